"""TransformerEngine's attention layer, with its projections."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadfuse.nn.attention import DotProductAttention, Mask
from steadfuse.nn.choices import one_of
from steadfuse.nn.norm import LayerNorm, RMSNorm
from steadfuse.nn.projections import Norm, Projection, rotate
from steadfuse.ops.attention.packing import split_packed

_NORMS = ("LayerNorm", "RMSNorm")
_DEFAULT_INIT = partial(torch.nn.init.normal_, std=0.023)


class MultiheadAttention(torch.nn.Module):
    """Projections to q, k and v, `DotProductAttention`, and the output projection. Arguments and
    parameter names are TransformerEngine's. See docs/attention.md."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: torch.device | str | None = None,
        qkv_format: str = "sbhd",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.head_size = d = kv_channels or hidden_size // max(num_attention_heads, 1)
        self.qkv_format = one_of("qkv_format", qkv_format, ("sbhd", "bshd", "thd"))
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        core = DotProductAttention(
            num_attention_heads,
            d,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            tp_size=tp_size,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            backend=backend,
            device=device,
        )

        factory: dict[str, Any] = {"device": device, "dtype": params_dtype}
        self.q_norm, self.k_norm = (_qk_norm(qk_norm_type, d, qk_norm_eps, factory) for _ in "qk")
        one_of("normalization", normalization, _NORMS)
        norm = (
            Norm(normalization, layernorm_epsilon, zero_centered_gamma) if input_layernorm else None
        )

        def projection(norm: Norm | None, fused: bool, **sizes: int) -> Projection:
            parts = {"": sum(sizes.values())} if fused else {f"{k}_": n for k, n in sizes.items()}
            init = init_method or _DEFAULT_INIT
            return Projection(hidden_size, parts, bias, init, norm, **factory)

        width, kv_width = num_attention_heads * d, core.num_gqa_groups * d
        if attention_type == "self":
            self._first = "layernorm_qkv" if norm else "qkv"
            first = projection(norm, fuse_qkv_params, query=width, key=kv_width, value=kv_width)
            self.add_module(self._first, first)
        else:
            self._first = "layernorm_query" if norm else "query_layer"
            self.add_module(self._first, projection(norm, fuse_qkv_params or not norm, query=width))
            self.key_value = projection(None, fuse_qkv_params, key=kv_width, value=kv_width)
        self.core_attention = core
        init = output_layer_init_method or _DEFAULT_INIT
        self.proj = Projection(width, {"": hidden_size}, bias, init, None, **factory)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        *,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        **options: Any,
    ) -> Any:
        """The output; then if they were asked for, the output's bias, which is then not added,
        and the input after its norm. `options` go to `DotProductAttention`."""
        cross = self.core_attention.attention_type == "cross"
        self._check("hidden_states", hidden_states)
        one_of("qkv_format", options.get("qkv_format"), (None, self.qkv_format))
        if not cross and encoder_output is not None:
            raise ValueError("encoder_output is given, but attention_type is 'self'")
        mixed, normed, _ = getattr(self, self._first)(hidden_states)
        groups = self.core_attention.num_gqa_groups
        if cross:
            self._check("encoder_output", encoder_output)
            q = mixed.unflatten(-1, (-1, self.head_size))
            k, v = self._split(self.key_value(encoder_output)[0], groups, groups)
        else:
            q, k, v = self._split(mixed, self.core_attention.num_attention_heads, groups, groups)

        if self.qk_norm_before_rope:
            q, k = self._normed(q, k)
        if rotary_pos_emb is not None:
            q, k = self._rotated(q, k, rotary_pos_emb, options)
        if not self.qk_norm_before_rope:
            q, k = self._normed(q, k)

        options |= dict(attn_mask_type=attn_mask_type, window_size=window_size)
        options["bottom_right_diagonal"] = bottom_right_diagonal
        context = self.core_attention(q, k, v, attention_mask, **options)
        out, _, bias = self.proj(context, not self.return_bias)
        extras = [bias] * self.return_bias + [normed] * self.return_layernorm_output
        return (out, *extras) if extras else out

    def _check(self, name: str, x: Any) -> None:
        rank = len(self.qkv_format) - 1
        if not isinstance(x, Tensor) or x.dim() != rank or x.shape[-1] != self.hidden_size:
            got = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{name} must have {rank} dimensions for {self.qkv_format!r}, the last of "
                f"{self.hidden_size}, got {got}"
            )

    def _split(self, mixed: Tensor, *heads: int) -> list[Tensor]:
        """Interleaved weights have each key head's queries, key and value in turn."""
        outer = heads[-1] if self.qkv_weight_interleaved else 1
        grouped = mixed.unflatten(-1, (outer, sum(heads) // outer, self.head_size))
        return [x.flatten(-3, -2) for x in split_packed(grouped, [n // outer for n in heads], -2)]

    def _normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q).to(q.dtype), self.k_norm(k).to(k.dtype)

    def _rotated(self, q: Tensor, k: Tensor, angles: Any, options: Any) -> tuple[Tensor, Tensor]:
        def starts(*names: str) -> Any:
            given = [options.get(f"cu_seqlens_{name}") for name in names]
            return ([x for x in given if x is not None] or [None])[0]

        q_angles, k_angles = (angles, angles) if isinstance(angles, Tensor) else angles
        layout, interleaved = self.qkv_format, self.rotary_pos_interleaved
        return (
            rotate(q, q_angles, layout, starts("q_padded", "q"), interleaved),
            rotate(k, k_angles, layout, starts("kv_padded", "kv", "q_padded", "q"), interleaved),
        )


def _qk_norm(kind: str | None, d: int, eps: float, factory: Any) -> torch.nn.Module | None:
    if one_of("qk_norm_type", kind, (None, "L2Normalization", *_NORMS)) is None:
        return None
    if kind == "L2Normalization":
        return _L2Norm(eps)
    return (LayerNorm if kind == "LayerNorm" else RMSNorm)(d, eps, **factory)


class _L2Norm(torch.nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * (x.square().sum(-1, keepdim=True) + self.eps).rsqrt()
