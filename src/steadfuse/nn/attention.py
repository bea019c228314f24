"""TransformerEngine's attention module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadfuse.nn.choices import MASK_TYPES, one_of
from steadfuse.ops.attention.arguments import layout_code
from steadfuse.ops.attention.checks import check_layout
from steadfuse.ops.attention.ops import alibi_slopes as standard_slopes
from steadfuse.ops.attention.ops import attention
from steadfuse.ops.attention.problem import THD, to_bhsd, view_from_bhsd
from steadfuse.ops.softmax.checks import not_a_tensor

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")

Mask = Tensor | tuple[Tensor, Tensor] | None


def _mask_type(name: str) -> str:
    name = str(name).replace(",", "_").replace("causal_padding", "padding_causal")
    one_of("attn_mask_type", name, MASK_TYPES)
    return name


class DotProductAttention(torch.nn.Module):
    """`steadfuse.attention` under TransformerEngine's arguments. See docs/attention.md."""

    softmax_offset: torch.nn.Parameter | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        tp_size: int = 1,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        one_of("tp_size", tp_size, (1,))
        self.num_attention_heads = heads = num_attention_heads
        self.num_gqa_groups = groups = heads if num_gqa_groups is None else num_gqa_groups
        if heads < 1 or groups < 1 or heads % groups:
            raise ValueError(
                f"num_attention_heads must be a positive multiple of num_gqa_groups, got {heads} "
                f"and {groups}"
            )
        d_qk, d_v = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.kv_channels = d_qk, d_v
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout must be in [0, 1), got {attention_dropout}")
        self.attention_dropout = attention_dropout
        layout_code("qkv_format", qkv_format)
        self.qkv_format = qkv_format
        self.attn_mask_type = _mask_type(attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number = layer_number
        self.attention_type = one_of("attention_type", attention_type, ("self", "cross"))
        self.softmax_scale = d_qk**-0.5 if softmax_scale is None else softmax_scale
        softmax_types = ("vanilla", "off-by-one", "learnable")
        self.softmax_type = one_of("softmax_type", softmax_type, softmax_types)
        self.return_max_logit = return_max_logit
        self.backend = backend
        offset = torch.nn.Parameter(torch.zeros(heads, device=device))
        self.register_parameter("softmax_offset", offset if softmax_type == "learnable" else None)

    def reset_parameters(self) -> None:
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: None = None,
        pad_between_seqs: bool | None = None,
    ) -> Any:
        """The output with its heads merged, such as [tokens, batch, heads * d_v]; and with
        `return_max_logit`, each head's largest logit too."""
        if inference_params is not None:
            raise ValueError("inference_params must be None: there is no KV cache")
        qkv_format = qkv_format or self.qkv_format
        layout = layout_code("qkv_format", qkv_format)
        self._check_heads(layout, query_layer, key_layer, value_layer)
        mask_type = self.attn_mask_type if attn_mask_type is None else _mask_type(attn_mask_type)
        options = self._band(mask_type, window_size, bottom_right_diagonal)
        options |= self._bias(
            core_attention_bias_type, core_attention_bias, alibi_slopes, query_layer
        )

        padding = None
        if layout == THD or mask_type.startswith("padding"):
            if (
                self.attention_type == "cross"
                and cu_seqlens_q is not None
                and cu_seqlens_kv is None
            ):
                raise ValueError("cross-attention with cu_seqlens_q needs cu_seqlens_kv too")
            options |= dict(cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_kv)
        if layout == THD:
            options["cu_seqlens_q_padded"] = cu_seqlens_q_padded
            options["cu_seqlens_kv_padded"] = cu_seqlens_kv_padded
        elif mask_type.startswith("padding") and cu_seqlens_q is None and cu_seqlens_kv is None:
            padding, key_padding = self._padding(attention_mask, layout, query_layer, key_layer)
            options["cu_seqlens_kv"] = sums = _cumulative_lengths(key_padding)
            if padding is not None:
                shared = isinstance(attention_mask, Tensor)
                options["cu_seqlens_q"] = sums if shared else _cumulative_lengths(padding)
            options["mask"] = key_padding[:, None, None]
            if self.return_max_logit and padding is not None:
                options["mask"] = options["mask"] | padding[:, None, :, None]
        if mask_type == "arbitrary":
            if not isinstance(attention_mask, Tensor):
                raise not_a_tensor("attention_mask, for 'arbitrary',", attention_mask)
            options["mask"] = attention_mask

        options |= dict(
            layout=qkv_format,
            out_layout="bshd" if qkv_format == "bhsd" else qkv_format,
            sink=0.0 if self.softmax_type == "off-by-one" else self.softmax_offset,
            scale=self.softmax_scale,
            dropout=self.attention_dropout if self.training else 0.0,
            return_max_logit=self.return_max_logit,
            backend=self.backend,
        )
        results = attention(query_layer, key_layer, value_layer, **options)
        out = results[0] if self.return_max_logit else results
        if padding is not None:  # Padding before a sequence's end
            out_layout = layout_code("qkv_format", options["out_layout"])
            out = out.masked_fill(view_from_bhsd(padding[:, None, :, None], out_layout), 0)
        return (out.flatten(-2), results[1]) if self.return_max_logit else out.flatten(-2)

    def _check_heads(self, layout: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        d_qk, d_v = self.kv_channels
        for name, x, wanted in (
            ("query_layer", q, (self.num_attention_heads, d_qk)),
            ("key_layer", k, (self.num_gqa_groups, d_qk)),
            ("value_layer", v, (self.num_gqa_groups, d_v)),
        ):
            if not isinstance(x, Tensor):
                raise not_a_tensor(name, x)
            check_layout(name, x, layout)
            if to_bhsd(x.shape, layout, 1)[1::2] != wanted:
                raise ValueError(
                    f"{name} must have {wanted[0]} heads of {wanted[1]} features, "
                    f"got shape {list(x.shape)}"
                )

    def _band(self, mask_type: str, window: Any, bottom_right: bool | None) -> dict[str, Any]:
        window = self.window_size if window is None else window
        if causal := MASK_TYPES[mask_type]:
            return {"causal": causal, "window": window}
        bottom_right = self.bottom_right_diagonal if bottom_right is None else bottom_right
        # A causal module's default window does not outlive a change of mask type.
        window = None if window is not None and tuple(window) == (-1, 0) else window
        return {"window": window, "diagonal": "top_left" if bottom_right is False else None}

    def _bias(self, kind: str, bias: Any, slopes: Tensor | None, q: Tensor) -> dict[str, Any]:
        one_of("core_attention_bias_type", kind, _BIAS_TYPES)
        if kind.endswith("scale_bias") != (bias is not None):
            given = "None" if bias is None else "a tensor"
            raise ValueError(f"core_attention_bias is {given}, but its type is {kind!r}")
        if kind == "alibi":
            slopes = (
                standard_slopes(self.num_attention_heads, q.device) if slopes is None else slopes
            )
            return {"alibi_slopes": slopes}
        if slopes is not None:
            raise ValueError(f"alibi_slopes is given, but core_attention_bias_type is {kind!r}")
        return {"bias": bias.float() * self.softmax_scale if kind == "pre_scale_bias" else bias}

    def _padding(self, mask: Mask, layout: int, q: Tensor, k: Tensor) -> tuple[Any, Tensor]:
        """[batch, tokens] for the queries, if they have padding, and for the keys."""

        def flat(mask: Any, x: Tensor) -> Tensor:
            batch, _, tokens, _ = to_bhsd(x.shape, layout, 1)
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
                raise TypeError(
                    "a padding mask type needs cu_seqlens or a bool attention_mask, got "
                    f"{mask.dtype if isinstance(mask, Tensor) else type(mask).__name__}"
                )
            if mask.shape != (batch, 1, 1, tokens):
                raise ValueError(
                    f"attention_mask must be {[batch, 1, 1, tokens]} for padding, got "
                    f"{list(mask.shape)}: use attn_mask_type='arbitrary' for others"
                )
            return mask[:, 0, 0]

        if isinstance(mask, (tuple, list)):
            return flat(mask[0], q), flat(mask[-1], k)
        return flat(mask, q) if self.attention_type == "self" else None, flat(mask, k)


def _cumulative_lengths(padding: Tensor) -> Tensor:
    """A length runs to the last real token, so that padding on the left is right too."""
    ends = torch.arange(1, padding.shape[1] + 1, device=padding.device).masked_fill(padding, 0)
    return pad(pad(ends, (1, 0)).amax(1).cumsum(0), (1, 0))
