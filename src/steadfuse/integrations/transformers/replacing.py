"""Walks a model: to put steadfuse's pieces in, and to say where they are."""

import re
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from steadfuse.integrations.transformers import attention, call, experts, forwards, loss
from steadfuse.integrations.transformers.families import PROJECTION, is_known
from steadfuse.integrations.transformers.report import Report
from steadfuse.integrations.transformers.swaps import Maker, maker_of, swap
from steadfuse.nn import Linear
from steadfuse.ops.attention.problem import LARGEST_HEAD
from steadfuse.ops.quant.recipes import Recipe

NAME = "steadfuse"
AttentionInterface.register(NAME, attention.forward)
AttentionMaskInterface.register(NAME, attention.mask)
ExpertsInterface.register(NAME, experts.forward)

_WORDS: dict[Maker | None, str] = {
    forwards.norm: "sf.rms_norm",
    forwards.mlp: "sf.swiglu",
    forwards.attention: "sf.rope",
    forwards.layer: "the residual is added within the norm",
    loss.head: "sf.linear_cross_entropy, in training with labels",
}


def _outermost(model: Any) -> list[Any]:
    if isinstance(model, PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in _outermost(child)]


def _models_in(model: Any) -> list[Any]:
    models = _outermost(model) if isinstance(model, torch.nn.Module) else []
    if not models:
        raise TypeError(
            f"model must be or hold a model of transformers, got {type(model).__name__}"
        )
    return models


def _attention_obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its scores"
    if (getattr(config, "head_dim", None) or 0) > LARGEST_HEAD:
        return f"its heads have over {LARGEST_HEAD} features"
    # A model that takes FlexAttention's masks does not treat a mask as a tensor.
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not all(part._supports_attention_backend and part._supports_flex_attn for part in parts):
        return "the model takes no attention backend with masks of its own"
    return None


def _maker_for(module: Any, outermost: bool) -> Maker | None:
    kind = type(module)
    if "forward" in vars(module):  # As device_map leaves it. It would not call the class's.
        return None
    if is_known(kind.forward, "norm") and module.weight.dim() == 1:
        return forwards.norm
    if is_known(kind.forward, "mlp") and forwards.is_silu(module.act_fn):
        return forwards.mlp
    if is_known(kind.forward, "layer"):
        return forwards.layer
    if not outermost and call.masks_of(kind):
        return call.not_waiting
    return forwards.attention if forwards.rotation_of(kind) else None


def _set_recipe(module: Any, recipe: Recipe | None) -> None:
    if type(module) is torch.nn.Linear and recipe is not None and "forward" not in vars(module):
        module.__class__ = Linear
        vars(module).update(vars(Linear(1, 1, device="meta")) | vars(module))
    if type(module) is Linear:
        module.recipe = recipe


def _replace_in(model: Any, recipe: Recipe | None) -> None:
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if maker_of(module) is None and (maker := _maker_for(module, module is model)):
            swap(module, maker)
        elif re.fullmatch(PROJECTION, name):
            _set_recipe(module, recipe)

    if _attention_obstacle(model) is None:
        model.set_attn_implementation(NAME)
    mixtures = [module for module in modules.values() if experts.are_experts(module)]
    if mixtures and all(map(experts.activation_of, mixtures)):
        model.set_experts_implementation(NAME)
        for module in mixtures:
            experts.set_recipe(module, recipe)

    head = model.get_output_embeddings()
    usual = getattr(model, "_loss_function", LOSS_MAPPING.get(model.loss_type)) is ForCausalLMLoss
    if usual and type(head) is torch.nn.Linear and "forward" not in vars(model):
        swap(model, call.noting)
        swap(head, loss.head)
        model.loss_function = loss.causal_loss


def replace(model: Any, recipe: Recipe | None) -> None:
    models = _models_in(model)
    for found in models:
        if (getattr(found, "_tp_size", None) or 1) > 1:
            raise ValueError(f"model must not be tensor-parallel, got a size of {found._tp_size}")
    for found in models:
        _replace_in(found, recipe)


def _finding(name: str, module: Any, obstacle: str | None) -> tuple[bool, str] | None:
    """Whether the module runs on steadfuse, and in words. None for a mere container."""
    kind, words = type(module).__name__, _WORDS.get(maker_of(module))
    config = getattr(module, "config", None)
    if experts.are_experts(module):
        if getattr(config, "_experts_implementation", None) != NAME:
            return False, f"{kind} is not known as a SwiGLU between two projections"
        recipe = experts.recipe_of(module)
        return True, "sf.moe" + f" with {type(recipe).__name__}" * bool(recipe)
    if kind.endswith("Attention"):
        if getattr(config, "_attn_implementation", None) == NAME:
            return True, "sf.attention" + f" and {words}" * bool(words)
        reason = obstacle or "another implementation is set"
        return bool(words), f"{words}, but not the attention: {reason}" if words else reason
    if words:
        return True, words
    if isinstance(module, Linear) and module.recipe is not None:
        return True, f"sf.nn.Linear with {type(module.recipe).__name__}"
    if isinstance(module, torch.nn.Linear):
        plain = type(module) in (Linear, torch.nn.Linear) and re.fullmatch(PROJECTION, name)
        return False, "only a recipe changes it" if plain else "not a plain projection in a layer"
    if kind.endswith("MLP") and any(map(experts.are_experts, module.children())):
        return None
    if kind.endswith("MLP") or next(module.parameters(recurse=False), None) is not None:
        return False, f"steadfuse has no twin of this {kind}"
    return None


def survey(model: Any) -> Report:
    report = Report({}, {})
    for found in _models_in(model):
        obstacle = _attention_obstacle(found)
        for name, module in found.named_modules():
            if finding := _finding(name, module, obstacle):
                (report.replaced if finding[0] else report.left)[name] = finding[1]
    return report
