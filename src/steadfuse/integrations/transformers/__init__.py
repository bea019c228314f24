"""`accelerate`, for models of Hugging Face's transformers. See docs/transformers.md."""

from collections.abc import Collection
from typing import TypeVar

import torch

from steadfuse.integrations.transformers.report import Report
from steadfuse.ops.quant.recipes import Recipe, require_recipe

Model = TypeVar("Model", bound=torch.nn.Module)
PIECES = ("attention", "experts", "norm", "rope", "mlp", "loss")


def accelerate(model: Model, recipe: Recipe | None = None, *, skip: Collection[str] = ()) -> Model:
    """Puts steadfuse's ops into `model`, in place, and returns it. Its parameters stay as they are.

    Args:
        model: A model of transformers, or a wrapper of one.
        recipe: From `sf.quant`, for the layers' projections and experts in FP8. Another call
            changes it.
        skip: Pieces to leave: "attention", "experts", "norm", "rope", "mlp" or "loss".
    """
    from steadfuse.integrations.transformers import replacing

    if recipe is not None:
        require_recipe(recipe)
    if isinstance(skip, str) or not set(skip) <= set(PIECES):
        raise ValueError(f"skip must be a list of some of {', '.join(PIECES)}, got {skip!r}")
    replacing.replace(model, recipe, skip)
    return model


def explain_accelerate(model: torch.nn.Module) -> Report:
    """What runs on steadfuse in `model`, and what does not. Print it."""
    from steadfuse.integrations.transformers import survey

    return survey.survey(model)
