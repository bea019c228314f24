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
from steadfuse.ops.quant.hardware import uses_fnuz
from steadfuse.ops.quant.planned import Results
from steadfuse.ops.quant.recipes import GRADIENT, INPUT, ROLES, WEIGHT, Recipe
from steadfuse.ops.quant.storage import Cast
from steadfuse.ops.softmax.checks import check_float, not_a_tensor


class Settings(NamedTuple):
    casts: tuple[Cast, ...]  # For each role, or none without a recipe
    state: delayed.State | None
    save_quantized_weight: bool
    accumulate: bool  # Into weight.main_grad
    overwrite: bool


def casts_for(recipe: Recipe | None, device: torch.device) -> tuple[Cast, ...]:
    if recipe is None:
        return ()
    fnuz = uses_fnuz(device)
    casts = [recipe.cast(role, fnuz) for role in (INPUT, WEIGHT, GRADIENT)]
    native = is_native(casts[INPUT].kind, device)
    return tuple([for_product(cast, native) for cast in casts])


class CastInput:
    """An input that is already in FP8, for any `sf.nn.Linear` with the same recipe.

    It is no tuple or dataclass, so that wrappers which convert a module's inputs pass it by.
    """

    __slots__ = ("cast", "source", "usages")

    def __init__(self, source: Tensor, usages: Results, cast: Cast) -> None:
        self.source = source  # Takes the gradient. Its values are never read.
        self.usages, self.cast = usages, cast

    @property
    def shape(self) -> torch.Size:
        return self.source.shape

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Not differentiable."""
        data, cast, source = self.usages.data, self.cast, self.source
        form = (cast.kind, False, cast.swizzle, dtype or source.dtype)
        values: Tensor = planned.dequantize(data, self.usages.scales, None, len(data), *form)
        return values[: math.prod(self.shape[:-1]), : self.shape[-1]].reshape(self.shape)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def shaped(y: Tensor, x: Tensor) -> Tensor:
    """Rows that were made of `as_rows(x)`, under x's leading dimensions again."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def needs_of(*tensors: Tensor | None) -> tuple[bool, ...]:
    """Whether each is to get a gradient."""
    training = torch.is_grad_enabled()
    return tuple([training and x is not None and x.requires_grad for x in tensors])


def history(settings: Settings) -> Tensor | None:
    return None if settings.state is None else settings.state.amax


def of_role(amaxes: Tensor | None, role: int) -> Tensor | None:
    return (
        None if amaxes is None else amaxes.narrow(0, role * (n := amaxes.shape[0] // len(ROLES)), n)
    )


def amaxes_for_forward(settings: Settings, trains: bool) -> Tensor | None:
    """A frozen layer's history would never advance, so that layer measures its tensors."""
    if settings.state is None or (torch.is_grad_enabled() and not trains):
        return None
    return delayed.for_forward(settings.state)


def quantize_role(
    x: Tensor,
    role: int,
    settings: Settings,
    amaxes: Tensor | None,
    *,
    rowwise: bool = True,
    columnwise: bool,
    sums: bool = False,
) -> Results:
    amax = of_role(amaxes, role)
    return planned.quantize(x, None, amax, (rowwise, columnwise, sums), settings.casts[role])


def quantize_weight(weight: Tensor, settings: Settings, columnwise: bool) -> Results:
    return quantize_role(
        weight.detach(), WEIGHT, settings, history(settings), columnwise=columnwise
    )


class Kept(NamedTuple):
    """For the backward pass. A tensor that comes without scales has yet to be cast."""

    x: Any
    x_scales: Any
    x_amax: Any
    weight: Any
    weight_scales: Any
    weight_amax: Any


def forward_product(
    xq: Results,
    rows: int,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    settings: Settings,
    amaxes: Tensor | None,
    wq: Results | None,
    needs: tuple[bool, bool],
) -> tuple[Tensor, Kept]:
    """`needs` says which of x and the weight are to get a gradient."""
    keep = needs[0] and settings.save_quantized_weight
    if wq is None:
        wq = quantize_role(weight, WEIGHT, settings, amaxes, columnwise=keep)
    later: Any = (wq.columnwise_data, wq.columnwise_scales) if keep else (weight, None)
    x_data, x_scales = (xq.columnwise_data, xq.columnwise_scales) if needs[1] else (None, None)
    weight_data, weight_scales = later if needs[0] else (None, None)
    x_amax, weight_amax = (None, None) if amaxes is None else (xq.amax, wq.amax)
    saved = Kept(x_data, x_scales, x_amax, weight_data, weight_scales, weight_amax)
    a = Operand(xq.data, xq.scales, settings.casts[INPUT].kind)
    b = Operand(wq.data, wq.scales, settings.casts[WEIGHT].kind)
    return product(a, b, bias, rows, weight.shape[0], dtype, True), saved


def backward_products(
    dyq: Results,
    saved: Kept,
    settings: Settings,
    sizes: tuple[int, ...],
    dtypes: tuple[torch.dtype, torch.dtype],
    needs: tuple[bool, bool],
) -> tuple[Any, Any]:
    """The gradients of x and the weight. `sizes` is (rows, outputs, inputs)."""
    (m, n, k), casts, dx, dw = sizes, settings.casts, None, None
    scales, turned_scales = dyq.scales, dyq.columnwise_scales
    if settings.state is not None:
        seen = (saved.x_amax, saved.weight_amax, dyq.amax)
        scales = turned_scales = delayed.record(scales, seen, settings.state)
    if needs[0]:
        data, weight_scales = saved.weight, saved.weight_scales
        if weight_scales is None:
            wq = quantize_role(
                data, WEIGHT, settings, history(settings), rowwise=False, columnwise=True
            )
            data, weight_scales = wq.columnwise_data, wq.columnwise_scales
        a = Operand(dyq.data, scales, casts[GRADIENT].kind)
        dx = product(
            a, Operand(data, weight_scales, casts[WEIGHT].kind), None, m, k, dtypes[0], False
        )
    if needs[1]:
        a = Operand(dyq.columnwise_data, turned_scales, casts[GRADIENT].kind)
        b = Operand(saved.x, saved.x_scales, casts[INPUT].kind)
        dw = product(a, b, None, n, k, dtypes[1], False)
    return dx, dw


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        settings: Settings,
        amaxes: Tensor | None,
        made: tuple[Results | None, Results | None],
        needs: tuple[bool, bool],
    ) -> Tensor:
        xq, wq = made
        if xq is None:
            xq = quantize_role(x, INPUT, settings, amaxes, columnwise=needs[1])
        y, saved = forward_product(xq, x.shape[0], weight, bias, dtype, settings, amaxes, wq, needs)
        ctx.save_for_backward(*saved)
        ctx.settings, ctx.features = settings, x.shape[1]
        ctx.dtypes = (x.dtype, torch.float32 if settings.accumulate else weight.dtype)
        ctx.needs = (*needs, bias is not None and bias.requires_grad)
        if settings.accumulate:
            ctx.weight = weight
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        accumulation.refuse_second_derivative()
        saved, (need_x, need_weight, need_bias), settings = (
            ctx.saved_tensors,
            ctx.needs,
            ctx.settings,
        )
        need_weight = need_weight and (not settings.accumulate or accumulation.is_asked_for(ctx))
        if not (need_x or need_weight):
            return None, None, dy.sum(0) if need_bias else None, *[None] * 5
        amaxes = history(settings)
        dyq = quantize_role(
            dy, GRADIENT, settings, amaxes, rowwise=need_x, columnwise=need_weight, sums=need_bias
        )
        form = ((*dy.shape, ctx.features), ctx.dtypes, (need_x, need_weight))
        dx, dw = backward_products(dyq, Kept(*saved), settings, *form)
        if need_weight and settings.accumulate:
            dw = accumulation.accumulate(ctx.weight, dw, settings.overwrite)
        return dx, dw, dyq.sums if need_bias else None, *[None] * 5


def output_dtype(x: Any, weight: Tensor, name: str = "input") -> torch.dtype:
    if not isinstance(x, Tensor):
        raise not_a_tensor(name, x)
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"{name} must be [..., {weight.shape[-1]}], got shape {list(x.shape)}")
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but weight on {weight.device}")
    check_float(name, x)
    check_float("weight", weight)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"outside autocast, {name} must be {weight.dtype} as weight is, got {x.dtype}"
        )
    return x.dtype


def _check_cast(x: CastInput, settings: Settings, trains: bool) -> None:
    if not settings.casts or x.cast != settings.casts[INPUT]:
        raise ValueError("input was quantized with another recipe than this layer has")
    if trains and x.usages.columnwise_data.dim() != 2:
        raise ValueError("input was quantized with gradients off, so the weight can get none")


def linear(
    x: Tensor | CastInput,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
    cached: Results | None = None,
) -> Tensor:
    """`cached` is from `quantize_weight`."""
    training, usages = torch.is_grad_enabled(), None
    if isinstance(x, CastInput):
        _check_cast(x, settings, training and weight.requires_grad)
        usages, x = x.usages, x.source
    dtype, rows = output_dtype(x, weight), as_rows(x)
    if not settings.casts:
        y = accumulation.AccumulatingLinear.apply(rows, weight, bias, dtype, settings.overwrite)
    else:
        needs = (training and x.requires_grad, training and weight.requires_grad)
        amaxes = amaxes_for_forward(settings, needs[0] or needs[1])
        y = _Linear.apply(rows, weight, bias, dtype, settings, amaxes, (usages, cached), needs)
    return shaped(y, x)
