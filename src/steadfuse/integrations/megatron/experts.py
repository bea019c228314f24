"""This rank's experts, as two grouped layers."""

from typing import Any

import torch
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from steadfuse.integrations.megatron.expert_linear import ExpertLinear
from steadfuse.integrations.megatron.quantizing import EXTRA
from steadfuse.ops.grouped.ops import sorted_experts
from steadfuse.ops.quant.recipes import Recipe
from steadfuse.ops.swiglu.form import SwiGLU, gate_of

_SLOPES = {
    torch.nn.functional.silu: 1.0,
    activations.quick_gelu: 1.702,
    fused_bias_geglu.quick_gelu: 1.702,
}


def _fused_activation(config: Any) -> SwiGLU | None:
    if not config.gated_linear_unit or config.activation_func not in _SLOPES:
        return None
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    return SwiGLU(alpha=_SLOPES[config.activation_func], limit=limit, offset=offset)


def _activate(config: Any, x: Tensor) -> Tensor:
    if not config.gated_linear_unit:
        return config.activation_func(x)  # type: ignore[no-any-return]
    gate, up = x.chunk(2, -1)
    if (limit := config.activation_func_clamp_value) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return config.activation_func(gate) * (up + config.glu_linear_offset)  # type: ignore[no-any-return]


class GroupedExperts(torch.nn.Module):
    """Gives each row its expert's result, times its probability. The dispatcher communicates."""

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        *,
        pg_collection: Any,
        name: str | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.config, self.activation = config, _fused_activation(config)
        self.linear_fc1 = ExpertLinear(num_local_experts, config, pg_collection, recipe, first=True)
        self.linear_fc2 = ExpertLinear(
            num_local_experts, config, pg_collection, recipe, first=False
        )

    def forward(self, x: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        scale: Tensor | None = probs
        if self.config.moe_apply_probs_on_input:
            if (choices := self.config.moe_router_topk) != 1:
                raise ValueError(f"moe_apply_probs_on_input needs moe_router_topk=1, got {choices}")
            x, scale = (x * probs[:, None]).to(x.dtype), None
        if self.activation is None:
            hidden = _activate(self.config, self.linear_fc1(x, tokens_per_expert))
            y = self.linear_fc2(hidden, tokens_per_expert)
            return y if scale is None else (y * scale[:, None]).to(y.dtype), None

        # The layers are not called, so no hook of theirs awaits the parameters' all-gather.
        ensure_params_ready(self.parameters())
        layers = self.linear_fc1.projection(None), self.linear_fc2.projection(None)
        if scale is not None and scale.dtype == torch.float64:  # From moe_router_dtype
            scale = scale.float()
        gate = gate_of(self.activation)
        return sorted_experts(x, layers, gate, tokens_per_expert, scale, True), None

    def backward_dw(self) -> None:
        """No gradient is ever delayed."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        state = {}
        for name in ("linear_fc1", "linear_fc2"):
            state.update(getattr(self, name).shards(prefix, name, sharded_offsets, metadata))
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also takes the keys of Megatron's `SequentialMLP`."""
        start = prefix + "local_experts."
        for key in [key for key in state if key.startswith(start)]:
            expert, _, name = key.removeprefix(start).partition(".")
            value = state.pop(key)
            if not name.endswith(EXTRA):
                state[prefix + name + expert] = value
        super()._load_from_state_dict(state, prefix, *args)
