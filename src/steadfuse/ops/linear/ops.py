"""y = x W^T + b and its gradients, each from two usages whose blocks run along the contraction.

y  = x     (rowwise)    by W (rowwise)
dx = dy    (rowwise)    by W (columnwise)
dW = dy (columnwise)    by x (columnwise)
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.linear import accumulation
from steadfuse.ops.linear.product import Operand, for_product, is_native, product
from steadfuse.ops.quant import delayed, planned
from steadfuse.ops.quant.checks import require_float
from steadfuse.ops.quant.hardware import uses_fnuz
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.recipes import Recipe

_INPUT, _WEIGHT, _GRADIENT = range(3)


class Usages(NamedTuple):
    """The first results of the op that quantizes. What was not asked for is an empty vector."""

    data: Tensor
    scales: Tensor
    columnwise_data: Tensor
    columnwise_scales: Tensor
    amax: Tensor
    sums: Tensor


class Settings(NamedTuple):
    recipe: Recipe | None
    state: delayed.State | None = None
    save_quantized_weight: bool = True
    accumulate: bool = False  # Into weight.main_grad
    overwrite: bool = False


def _quantize(x: Tensor, role: int, settings: Any, *wanted: bool) -> Usages:
    cast = settings.recipe.cast(role, uses_fnuz(x.device))
    scale = None if settings.state is None else settings.state.scale[role : role + 1]
    results = planned.quantize(
        x, None, scale, *wanted, *for_product(cast, is_native(cast.kind, x.device))
    )
    data, scales, turned, turned_scales, amax, sums, _ = results
    return Usages(
        data, scales, turned, scales if cast.kind == TENSOR else turned_scales, amax, sums
    )


def quantize_weight(weight: Tensor, settings: Settings, columnwise: bool) -> Usages:
    return _quantize(weight.detach(), _WEIGHT, settings, True, columnwise, False)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        settings: Any,
        cached: Usages | None,
        needs: tuple[bool, bool],
    ) -> Tensor:
        need_x, need_weight = needs
        keep = need_x and settings.save_quantized_weight
        xq = _quantize(x, _INPUT, settings, True, need_weight, False)
        wq = _quantize(weight, _WEIGHT, settings, True, keep, False) if cached is None else cached
        ctx.save_for_backward(
            *(xq[2:4] if need_weight else (None, None)),
            *(wq[2:4] if keep else (None, None)),
            weight if need_x and not keep else None,
            *((None, None) if settings.state is None else (xq.amax, wq.amax)),
        )
        ctx.settings, ctx.dtypes, ctx.features = settings, (x.dtype, weight.dtype), x.shape[1]
        ctx.kinds = kinds = [settings.recipe.cast(role, False).kind for role in range(3)]
        ctx.needs = (need_x, need_weight, bias is not None and bias.requires_grad)
        if settings.accumulate:
            ctx.weight = weight
        a, b = Operand(*xq[:2], kinds[_INPUT]), Operand(*wq[:2], kinds[_WEIGHT])
        return product(a, b, bias, x.shape[0], weight.shape[0], dtype, True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        accumulation.refuse_second_derivative()
        x_data, x_scales, w_data, w_scales, weight, x_amax, w_amax = ctx.saved_tensors
        (need_x, need_weight, need_bias), settings, kinds = ctx.needs, ctx.settings, ctx.kinds
        if not (need_x or need_weight):
            return None, None, dy.sum(0), None, None, None, None
        (m, n), k = dy.shape, ctx.features
        data, scales, turned, turned_scales, amax, sums = _quantize(
            dy, _GRADIENT, settings, need_x, need_weight, need_bias
        )
        if settings.state is not None:
            scales = turned_scales = delayed.record(scales, (x_amax, w_amax, amax), settings.state)
        dx = dw = None
        if need_x:
            if weight is not None:
                w_data, w_scales = _quantize(weight, _WEIGHT, settings, False, True, False)[2:4]
            a, b = (
                Operand(data, scales, kinds[_GRADIENT]),
                Operand(w_data, w_scales, kinds[_WEIGHT]),
            )
            dx = product(a, b, None, m, k, ctx.dtypes[0], False)
        if need_weight:
            a = Operand(turned, turned_scales, kinds[_GRADIENT])
            dtype = torch.float32 if settings.accumulate else ctx.dtypes[1]
            dw = product(a, Operand(x_data, x_scales, kinds[_INPUT]), None, n, k, dtype, False)
            if settings.accumulate:
                dw = accumulation.accumulate(ctx.weight, dw, settings.overwrite)
        return dx, dw, sums if need_bias else None, None, None, None, None


def _output_dtype(x: Any, weight: Tensor) -> torch.dtype:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, got {type(x).__name__}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"input must be [..., {weight.shape[1]}], got shape {list(x.shape)}")
    if x.device != weight.device:
        raise ValueError(f"input is on {x.device}, but weight on {weight.device}")
    require_float("input", x.dtype)
    require_float("weight", weight.dtype)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"outside autocast, input must be {weight.dtype} as weight is, got {x.dtype}"
        )
    return x.dtype


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings, cached: Usages | None = None
) -> Tensor:
    """`cached` is from `quantize_weight`."""
    dtype, training = _output_dtype(x, weight), torch.is_grad_enabled()
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if settings.recipe is None:
        y = accumulation.AccumulatingLinear.apply(rows, weight, bias, dtype, settings.overwrite)
    else:
        if settings.state is not None:
            delayed.note_forward()
        needs = (training and x.requires_grad, training and weight.requires_grad)
        y = _Linear.apply(rows, weight, bias, dtype, settings, cached, needs)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])  # type: ignore[no-any-return]
