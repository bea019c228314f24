"""`rms_norm` and `layer_norm`."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.layout.ranks import call_in_four_dimensions
from steadfuse.ops.linear.ops import CastInput, casts_for
from steadfuse.ops.norm import planned
from steadfuse.ops.quant.planned import results_of
from steadfuse.ops.quant.recipes import INPUT, Recipe, require_recipe
from steadfuse.ops.softmax.checks import check_rows


def normalise(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    zero_centered_gamma: bool,
    centred: bool,
    recipe: Recipe | None,
    columnwise: bool = True,
) -> Any:
    """Without `columnwise`, a cast serves only layers whose weights are frozen."""
    check_rows("x", x)
    for name, tensor in (("residual", residual), ("weight", weight), ("bias", bias)):
        if tensor is not None and not isinstance(tensor, Tensor):
            check_rows(name, tensor)
    if not isinstance(eps, (int, float, torch.SymFloat)) or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, got {eps!r}")
    form = (eps, 1.0 if zero_centered_gamma else 0.0, centred)
    if recipe is None:
        y, total, *_ = call_in_four_dimensions(planned.forward, x, residual, weight, bias, *form)
    else:
        require_recipe(recipe)
        cast = casts_for(recipe, x.device)[INPUT]
        args = (weight, bias, form, (columnwise and torch.is_grad_enabled(), *cast))
        y, total, _, _, *usages = call_in_four_dimensions(
            planned.CastNorm.apply, x, residual, *args
        )
        y = CastInput(y, results_of(usages, cast), cast)
    return y if residual is None else (y, total)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    zero_centered_gamma: bool = False,
    recipe: Recipe | None = None,
) -> Any:
    """x * (mean(x^2) + eps)^-1/2 * weight, along the last dimension. See docs/layers.md.

    The backward pass keeps x, or the sum, and one fp32 number for each row.

    Args:
        x: [..., features]
        weight: [features] in any float, or None.
        residual: Like x. Their sum is normalised, and the result is (y, that sum).
        zero_centered_gamma: Multiply by 1 + weight.
        recipe: From `sf.quant`. y is then in FP8, as an input for `sf.nn.Linear`.
    """
    return normalise(x, residual, weight, None, eps, zero_centered_gamma, False, recipe)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    zero_centered_gamma: bool = False,
    recipe: Recipe | None = None,
) -> Any:
    """`rms_norm` of x less its mean, plus `bias`."""
    return normalise(x, residual, weight, bias, eps, zero_centered_gamma, True, recipe)
