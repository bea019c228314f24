"""`sf.moe` behind transformers' interface for experts."""

from typing import Any

from torch import Tensor

from steadfuse.integrations.transformers.families import is_known
from steadfuse.integrations.transformers.forwards import is_silu
from steadfuse.ops.grouped.ops import moe
from steadfuse.ops.swiglu.form import PLAIN, SwiGLU
from steadfuse.runtime.autograd import constant


@constant
def _gate_of(kind: Any) -> str | None:
    return next(
        (role for role in ("gate", "clamped gate") if is_known(kind._apply_gate, role)), None
    )


def are_experts(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def activation_of(module: Any) -> SwiGLU | None:
    """None if the experts are not a SwiGLU between two projections."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    gate = _gate_of(type(module))
    if gate == "clamped gate":
        return SwiGLU(interleave=1, alpha=module.alpha, limit=module.limit, offset=1.0)
    return PLAIN if gate == "gate" and is_silu(module.act_fn) else None


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = activation_of(module)
    if activation is None:
        raise ValueError(f"steadfuse has no twin of the activation in {type(module).__name__}")
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return moe(
        *(hidden_states, top_k_index, top_k_weights, gate_up, down),
        gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        activation=activation,
        recipe=getattr(module, "steadfuse_recipe", None),
        save_quantized_weight=True,
    ).to(hidden_states.dtype)
