"""`sf.attention` as Megatron's core attention."""

import contextlib
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.utils import (
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor

from steadfuse.integrations.megatron.placement import placement
from steadfuse.nn.choices import one_of
from steadfuse.ops.attention.ops import attention

_SEQUENCES = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")


def _packing(params: Any) -> dict[str, Any]:
    if params is None:
        return dict(layout="sbhd")
    one_of("packed_seq_params.qkv_format", params.qkv_format, ("thd",))
    one_of("packed_seq_params.local_cp_size", params.local_cp_size, (None, 1))
    return dict(layout="thd", **{name: getattr(params, name) for name in _SEQUENCES})


class CoreAttention(torch.nn.Module):
    """Takes this rank's heads as [s, b, h, d] or [t, h, d], and merges them in its result.

    `apply_query_key_layer_scaling` needs nothing: its two factors cancel, and scores are fp32.
    """

    softmax_offset: Tensor | None

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        *,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any,
    ) -> None:
        super().__init__()
        self.config, self.tp_group = config, pg_collection.tp
        self.attn_mask_type, self.softmax_scale = attn_mask_type, softmax_scale
        windows = config.window_size, config.window_attn_skip_freq
        windowed = is_layer_window_attention(*windows, layer_number)
        self.window = tuple(config.window_size) if windowed else None
        self.current_max_attn_logits: Tensor | None = None  # QK-clip reads and clears it.

        kind = one_of("softmax_type", config.softmax_type, ("vanilla", "off-by-one", "learnable"))
        sink = torch.zeros(config.num_attention_heads // self.tp_group.size(), **placement(config))
        if kind == "learnable":
            if config.perform_initialization:
                config.init_method(sink)
            self.softmax_offset = torch.nn.Parameter(sink)
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        else:
            self.register_buffer("softmax_offset", None if kind == "vanilla" else sink, False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        config = self.config
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        dropout = config.attention_dropout if self.training else 0.0
        measure = config.qk_clip or config.log_max_attention_logit
        # Each rank's heads need their own dropout. Sequence parallelism seeds the ranks apart.
        forks = dropout > 0 and not config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            out = attention(
                query,
                key,
                value,
                causal="causal" in mask_type.name,
                window=self.window,
                sink=self.softmax_offset,
                scale=self.softmax_scale,
                mask=attention_mask,
                bias=attention_bias,
                dropout=dropout,
                return_max_logit=measure,
                backend="triton" if config.deterministic_mode and query.is_cuda else None,
                **_packing(packed_seq_params),
            )
        if measure:
            out, largest, earlier = out[0], out[1].detach(), self.current_max_attn_logits
            self.current_max_attn_logits = largest if earlier is None else largest.maximum(earlier)
        return out.flatten(-2)  # type: ignore[no-any-return]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        groups = dict(tp_group=self.tp_group, dp_cp_group=metadata["dp_cp_group"])
        state, axes = self.state_dict(keep_vars=True), {"softmax_offset": 0}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets, **groups)
