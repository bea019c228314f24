"""Puts steadfuse's pieces into a model."""

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from steadfuse.integrations.transformers import (
    attention,
    decoder,
    experts,
    forwards,
    loss,
    obstacles,
)
from steadfuse.integrations.transformers.families import PROJECTION, is_known
from steadfuse.integrations.transformers.swaps import swap
from steadfuse.nn import Linear
from steadfuse.ops.quant.recipes import Recipe

NAME = "steadfuse"
AttentionInterface.register(NAME, attention.forward)
AttentionMaskInterface.register(NAME, attention.mask)
ExpertsInterface.register(NAME, experts.forward)


def _outermost(model: Any) -> list[Any]:
    if isinstance(model, PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in _outermost(child)]


def models_in(model: Any) -> list[Any]:
    models = _outermost(model) if isinstance(model, torch.nn.Module) else []
    if not models:
        raise TypeError(
            f"model must be or hold a model of transformers, got {type(model).__name__}"
        )
    return models


def _set_recipe(module: Any, recipe: Recipe | None) -> None:
    if type(module) is torch.nn.Linear and recipe is not None and "forward" not in vars(module):
        module.__class__ = Linear
        vars(module).update(vars(Linear(1, 1, device="meta")) | vars(module))
    if type(module) is Linear:
        module.recipe = recipe


def _replace_in(model: Any, recipe: Recipe | None, skip: Collection[str]) -> None:
    whole = [
        p
        for p in ("attention", "experts", "loss")
        if p not in skip and not getattr(obstacles, p)(model)
    ]
    for name, module in list(model.named_modules()):
        twin = forwards.twin_of(module)
        if twin and twin[0] not in skip:
            swap(module, twin[1])
        elif is_known(type(module).forward, "decoder"):
            swap(module, decoder.not_waiting)
        elif re.fullmatch(PROJECTION, name):
            _set_recipe(module, recipe)

    if "attention" in whole:
        model.set_attn_implementation(NAME)
    mixtures = list(filter(experts.are_experts, model.modules()))
    if "experts" in whole and mixtures:
        model.set_experts_implementation(NAME)
        for module in mixtures:
            experts.set_recipe(module, recipe)
    if "loss" in whole and swap(model, loss.model):
        swap(model.get_output_embeddings(), loss.head)
        model.loss_function = loss.causal_loss


def replace(model: Any, recipe: Recipe | None, skip: Collection[str]) -> None:
    models = models_in(model)
    for found in models:
        if (getattr(found, "_tp_size", None) or 1) > 1:
            raise ValueError(f"model must not be tensor-parallel, got a size of {found._tp_size}")
    for found in models:
        _replace_in(found, recipe, skip)
