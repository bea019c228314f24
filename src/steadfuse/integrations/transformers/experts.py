"""`sf.moe` behind transformers' interface for experts."""

from typing import Any

from torch import Tensor

from steadfuse.integrations.transformers.families import is_known
from steadfuse.integrations.transformers.forwards import is_silu
from steadfuse.nn import AmaxHistory
from steadfuse.ops.grouped import checks
from steadfuse.ops.grouped.ops import Projection, routed_experts
from steadfuse.ops.grouped.stage import Options, casts_for
from steadfuse.ops.linear.ops import Settings
from steadfuse.ops.quant.recipes import ROLES, DelayedScaling, Recipe
from steadfuse.ops.swiglu.form import PLAIN, SwiGLU, gate_of
from steadfuse.runtime.autograd import constant

_PROJECTIONS = ("gate_up_proj", "down_proj")


@constant
def _known_gate(kind: Any) -> str | None:
    return next(
        (role for role in ("gate", "clamped gate") if is_known(kind._apply_gate, role)), None
    )


def are_experts(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def activation_of(module: Any) -> SwiGLU | None:
    """None if the experts are not a SwiGLU between two projections."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    gate = _known_gate(type(module))
    if gate == "clamped gate":
        return SwiGLU(interleave=1, alpha=module.alpha, limit=module.limit, offset=1.0)
    return PLAIN if gate == "gate" and is_silu(module.act_fn) else None


def recipe_of(module: Any) -> Recipe | None:
    return getattr(module, "steadfuse_recipe", None)


def set_recipe(module: Any, recipe: Recipe | None) -> None:
    if recipe == recipe_of(module):
        return
    module.steadfuse_recipe = recipe
    for name in _PROJECTIONS:
        scaling, weight = None, getattr(module, name)
        if isinstance(recipe, DelayedScaling):
            scaling = AmaxHistory(recipe, len(ROLES) * len(weight), device=weight.device)
        setattr(module, f"{name}_scaling", scaling)


def _projection(module: Any, name: str) -> Projection:
    weight, scaling = getattr(module, name), getattr(module, f"{name}_scaling", None)
    state = None if scaling is None else scaling.state(weight.device)
    casts = casts_for(recipe_of(module), weight.device)
    settings = Settings(casts, state, save_quantized_weight=True, accumulate=False, overwrite=False)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return Projection(weight.mT if module.is_transposed else weight, bias, Options(settings))


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = activation_of(module)
    if activation is None:
        raise ValueError(f"steadfuse has no twin of the activation in {type(module).__name__}")
    up, down = (_projection(module, name) for name in _PROJECTIONS)
    gate = gate_of(activation)
    checks.projections(up.weight, down.weight, (up.bias, down.bias), gate.run)
    y = routed_experts(hidden_states, (up, down), gate, top_k_index, top_k_weights)
    return y.to(hidden_states.dtype)
