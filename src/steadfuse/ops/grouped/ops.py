"""`grouped_linear` and `moe`, and the calls behind the modules."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.grouped import checks, functions
from steadfuse.ops.grouped.routing import route
from steadfuse.ops.grouped.stage import Options, casts_for, stage_of
from steadfuse.ops.linear.ops import (
    Settings,
    amaxes_for_forward,
    as_rows,
    needs_of,
    output_dtype,
    shaped,
)
from steadfuse.ops.quant.recipes import Recipe, require_recipe
from steadfuse.ops.swiglu.form import PLAIN, Gate, SwiGLU, gate_of


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    options: Options


def _options(recipe: Recipe | None, weight: Tensor, save_quantized_weight: bool) -> Options:
    if recipe is not None:
        require_recipe(recipe)
    casts = casts_for(recipe, weight.device)
    return Options(Settings(casts, None, bool(save_quantized_weight), False, False))


def project(x: Tensor, layer: Projection, splits: Any) -> Tensor:
    weight, bias, options = layer
    dtype, needs = output_dtype(x, weight, "x"), needs_of(x, weight, bias)
    rows = as_rows(x)
    splits = checks.splits_of(splits, weight.shape[0], rows.shape[0], x.device)
    stage, history = (
        stage_of(options, weight, dtype),
        amaxes_for_forward(options.settings, any(needs[:2])),
    )
    apply = functions.GroupedLinear.apply
    return shaped(apply(rows, weight, bias, splits, stage, options.cached, history, needs), x)


def _experts(
    x: Tensor,
    layers: tuple[Projection, Projection],
    gate: Gate,
    dtype: torch.dtype,
    scale: Tensor | None,
    scale_bias: bool,
    *routing: Any,
) -> Tensor:
    up, down = layers
    tensors = (as_rows(x), up.weight, down.weight, up.bias, down.bias, scale)
    needs = needs_of(*tensors)
    stages = stage_of(up.options, up.weight, dtype), stage_of(down.options, down.weight, dtype)
    histories = (
        amaxes_for_forward(up.options.settings, any(needs[:2])),
        amaxes_for_forward(down.options.settings, any(needs[:4]) or needs[5]),
    )
    cached = up.options.cached, down.options.cached
    state = (stages, cached, histories, needs)
    return shaped(functions.Experts.apply(*tensors, *routing, gate, scale_bias, *state), x)


def sorted_experts(
    x: Tensor,
    layers: tuple[Projection, Projection],
    gate: Gate,
    splits: Any,
    scale: Tensor | None,
    scale_bias: bool,
) -> Tensor:
    weight = layers[0].weight
    dtype, rows = output_dtype(x, weight, "x"), math.prod(x.shape[:-1])
    splits = checks.splits_of(splits, weight.shape[0], rows, x.device)
    if scale is not None:
        column = isinstance(scale, Tensor) and scale.dim() == x.dim()
        checks.require_floats("scale", scale, (*x.shape[:-1], *[1] * column), x.device)
        scale = scale.reshape(rows)
    return _experts(x, layers, gate, dtype, scale, scale_bias, splits, None, None)


def routed_experts(
    x: Tensor, layers: tuple[Projection, Projection], gate: Gate, index: Tensor, weights: Tensor
) -> Tensor:
    weight = layers[0].weight
    dtype = output_dtype(x, weight, "x")
    checks.routing(index, weights, x)
    splits, tokens, rows, scale = route(as_rows(index), as_rows(weights), weight.shape[0])
    return _experts(x, layers, gate, dtype, scale, True, splits, tokens, rows)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    splits: Tensor | Sequence[int],
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
    save_quantized_weight: bool = True,
) -> Tensor:
    """Each group's rows of x times its weight, transposed, plus its bias. See docs/experts.md.

    Args:
        x: [rows, in], with the groups' rows one after another. Further rows give zeros.
        weight: [groups, out, in]. A transposed view is taken without a copy.
        splits: Each group's row count.
        bias: [groups, out]
        recipe: From `sf.quant`, for all three products in FP8.
        save_quantized_weight: Keep the FP8 weight for the backward pass, or else cast it again.
    """
    checks.weight_and_bias("weight", weight, "bias", bias)
    options = _options(recipe, weight, save_quantized_weight)
    return project(x, Projection(weight, bias, options), splits)


def moe(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: SwiGLU = PLAIN,
    recipe: Recipe | None = None,
    save_quantized_weight: bool = False,
) -> Tensor:
    """The sum over each token's choices of weight * expert(token). See docs/experts.md.

    For the backward pass it saves x, the first projection's result, and the routing.

    Args:
        x: [..., hidden]
        index: [..., choices]. An entry that names no expert is skipped.
        weights: [..., choices]
        gate_up: [experts, 2 * features, hidden]. A transposed view is taken without a copy.
        down: [experts, hidden, features], likewise.
        gate_up_bias, down_bias: [experts, 2 * features] and [experts, hidden]
        recipe, save_quantized_weight: As for `grouped_linear`.
    """
    gate = gate_of(activation)
    checks.projections(gate_up, down, (gate_up_bias, down_bias), gate.run)
    options = _options(recipe, gate_up, save_quantized_weight)
    layers = Projection(gate_up, gate_up_bias, options), Projection(down, down_bias, options)
    return routed_experts(x, layers, gate, index, weights)
