"""Finds out what runs on steadfuse in a model."""

import re
from typing import Any

import torch

from steadfuse.integrations.transformers import experts, forwards, loss, obstacles
from steadfuse.integrations.transformers.families import PROJECTION
from steadfuse.integrations.transformers.replacing import NAME, models_in
from steadfuse.integrations.transformers.report import Report
from steadfuse.integrations.transformers.swaps import Maker, maker_of
from steadfuse.nn import Linear

_WORDS: dict[Maker | None, str] = {
    forwards.norm: "sf.rms_norm",
    forwards.mlp: "sf.swiglu",
    forwards.attention: "sf.rope",
    forwards.layer: "the residual is added within the norm",
    loss.head: "sf.linear_cross_entropy, in training with labels",
}
_UNTOUCHED = "skipped, or changed since"


def _finding(name: str, module: Any, reasons: dict[str, str]) -> tuple[bool, str] | None:
    """Whether the module runs on steadfuse, and in words. None for a mere container."""
    kind, words = type(module).__name__, _WORDS.get(maker_of(module))
    config = getattr(module, "config", None)
    if experts.are_experts(module):
        if getattr(config, "_experts_implementation", None) != NAME:
            return False, reasons["experts"]
        recipe = experts.recipe_of(module)
        return True, "sf.moe" + f" with {type(recipe).__name__}" * bool(recipe)
    if kind.endswith("Attention"):
        if getattr(config, "_attn_implementation", None) == NAME:
            return True, "sf.attention" + f" and {words}" * bool(words)
        return bool(words), f"{words}, but not the attention: " * bool(words) + reasons["attention"]
    if words:
        return True, words
    if isinstance(module, Linear) and module.recipe is not None:
        return True, f"sf.nn.Linear with {type(module.recipe).__name__}"
    if isinstance(module, torch.nn.Linear):
        plain = type(module) in (Linear, torch.nn.Linear) and re.fullmatch(PROJECTION, name)
        return False, "only a recipe changes it" if plain else "not a plain projection in a layer"
    if forwards.twin_of(module):
        return False, "its forward pass is wrapped" if "forward" in vars(module) else _UNTOUCHED
    if kind.endswith("MLP") and any(map(experts.are_experts, module.children())):
        return None
    if kind.endswith("MLP") or next(module.parameters(recurse=False), None) is not None:
        return False, f"steadfuse has no twin of this {kind}"
    return None


def survey(model: Any) -> Report:
    report = Report({}, {})
    for found in models_in(model):
        pieces = ("attention", "experts", "loss")
        reasons = {piece: getattr(obstacles, piece)(found) or _UNTOUCHED for piece in pieces}
        for name, module in found.named_modules():
            if module is found.get_output_embeddings() and maker_of(module) is None:
                wrapped = "forward" in vars(found)
                report.left[name] = (
                    "the model's forward pass is wrapped" if wrapped else reasons["loss"]
                )
            elif finding := _finding(name, module, reasons):
                (report.replaced if finding[0] else report.left)[name] = finding[1]
    return report
