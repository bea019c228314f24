"""The forward and backward passes of a grouped linear layer, and of gated experts."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.grouped import planned
from steadfuse.ops.grouped.problem import Product
from steadfuse.ops.grouped.routing import combine, spread
from steadfuse.ops.grouped.stage import Stage, Usages, bias_gradient, usages_of
from steadfuse.ops.linear.accumulation import is_asked_for, refuse_second_derivative
from steadfuse.ops.linear.ops import Kept
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.recipes import GRADIENT, INPUT
from steadfuse.ops.swiglu import casting
from steadfuse.ops.swiglu.form import Gate

_KEPT = len(Kept._fields)


def _kept(x: tuple[Any, Any], x_usages: Usages, weight: Usages) -> Kept:
    return Kept(*x, x_usages.amax, *weight.columnwise, weight.amax)


def _release_saved(ctx: Any) -> None:
    """Unless the graph is retained, a saved tensor is then freed with its last name."""
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()


def _wants_weight(ctx: Any, stage: Stage, needed: bool, position: int) -> bool:
    return needed and (not stage.settings.accumulate or is_asked_for(ctx, position))


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        splits: Tensor,
        stage: Stage,
        cached: Any,
        history: Any,
        needs: tuple[bool, ...],
    ) -> Any:
        need_x, need_weight, _ = needs
        xq = stage.usages(INPUT, x, splits, None, history, None, (True, need_weight))
        wq = stage.weight_usages(weight, cached, history, need_x)
        ctx.save_for_backward(
            *_kept(xq.columnwise if need_weight else (None, None), xq, wq), splits
        )
        ctx.stage, ctx.needs, ctx.features = stage, needs, x.shape[1]
        ctx.bias_dtype = None if bias is None else bias.dtype
        p = stage.forward_product(xq, wq, splits, weight.shape[1], x.shape[1], bias, None)
        return planned.product(*p, True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        *saved, splits = ctx.saved_tensors
        kept, stage, (need_x, need_weight, need_bias) = Kept(*saved), ctx.stage, ctx.needs
        need_weight = _wants_weight(ctx, stage, need_weight, 1)
        dx = dw = db = None
        if need_x or need_weight:
            wanted = (need_x, need_weight)
            dyq = stage.usages(GRADIENT, dy, splits, None, stage.history(), None, wanted)
            dyq = stage.recorded(dyq, kept)
        if need_x:
            p = stage.backward_product(dyq, kept, splits, ctx.features, dy.shape[1], None)
            dx = planned.product(*p, True)
        if need_weight:
            dw = stage.weight_gradient(dyq, kept, None, splits, dy.shape[0])
        if need_bias:
            db = bias_gradient(dy, None, splits, ctx.bias_dtype)
        return dx, dw, db, *[None] * 5


def _row_dots(dy: Tensor, bias: Tensor, splits: Tensor) -> Any:
    """Of each row of dy with its member's bias."""
    weight, sizes = bias.to(dy.dtype)[:, None], (splits, 1, dy.shape[1])
    p = Product(
        dy, None, TENSOR, weight, None, False, TENSOR, *sizes, True, torch.float32, None, None
    )
    return planned.product(*p, True)[:, 0]


def _gradient(
    ctx: Any, p: Product, z: Tensor, h_amax: Any, wanted: tuple[bool, bool], need_h: bool
) -> tuple[Any, Kept, Tensor, Any]:
    """Back through the activation, from the product that gives its gradient. Returns the `wanted`
    usages of z's gradient, h again, and the gradients of the row scale and of the first bias."""
    first, need_bias, need_scale = ctx.stages[0], ctx.needs[3], ctx.needs[5]
    dz, h, sums = planned.gate_gradient(*p, *ctx.gate, z, need_h, need_scale)
    db = bias_gradient(dz, None, p.splits, ctx.b1_dtype) if need_bias else None
    dzq = None
    if wanted[0] or wanted[1]:
        dzq = first.usages(GRADIENT, dz, p.splits, None, first.history(), None, wanted)
    return dzq, Kept(h, None, h_amax, None, None, None), sums, db


def _fused_gradient(
    ctx: Any, p: Product, z: Tensor, h_amax: Any, wanted: tuple[bool, bool], need_h: bool
) -> tuple[Any, Kept, Tensor, Any]:
    """The same, with both casts in the kernel that makes their values."""
    (first, second), need_bias, need_scale = ctx.stages, ctx.needs[3], ctx.needs[5]
    cast, dh = first.settings.casts[GRADIENT], planned.product(*tuple(p)[:-1], None, False)
    amaxes = (
        first.amax(GRADIENT, first.history(), None),
        None,
        second.amax(INPUT, second.history(), h_amax),
    )
    of_h = (False, need_h, second.settings.casts[INPUT].fp8)
    job = casting.Job(
        z, None, dh, p.row_scale, p.splits, *amaxes, *wanted, *of_h, need_bias, need_scale
    )
    dzq, _, hq, sums = casting.gradients(job, ctx.gate, cast)
    kept = Kept(hq.columnwise_data, hq.scales, h_amax, None, None, None)
    return usages_of(dzq, cast), kept, sums, dzq.sums.to(ctx.b1_dtype) if need_bias else None


class Experts(torch.autograd.Function):
    """With `tokens` and `rows` from `route`, x is gathered and the result combined.

    Of the activations it keeps x and z. The scale's gradient is the dot product of h before its
    scale with h's gradient, so the second product's result is not needed for it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w1: Tensor,
        w2: Tensor,
        b1: Any,
        b2: Any,
        scale: Any,
        splits: Tensor,
        tokens: Any,
        rows: Any,
        gate: Gate,
        scale_bias: bool,
        stages: tuple[Stage, Stage],
        cached: tuple[Any, Any],
        histories: tuple[Any, Any],
        needs: tuple[bool, ...],
    ) -> Any:
        (first, second), (need_x, need_w1, need_w2, need_b1, _, need_scale) = stages, needs
        keep_z = need_x or need_w1 or need_w2 or need_b1 or need_scale
        hidden, features = x.shape[1], w2.shape[2]

        routing = None if tokens is None else (tokens, rows)
        keep_cast = need_w1 and tokens is None  # Gathered, even FP8 would outweigh the tokens.
        xq = first.usages(INPUT, x, splits, routing, histories[0], None, (True, keep_cast))
        wq = first.weight_usages(w1, cached[0], histories[0], need_x)
        kept = _kept(xq.columnwise if keep_cast else (x if need_w1 else None, None), xq, wq)
        fused = first.fuses(second, gate, features)
        terms = (b1, None if fused else scale)
        p = first.forward_product(xq, wq, splits, 2 * features, hidden, *terms)
        if fused:
            z, cast = planned.product(*p, False), second.settings.casts[INPUT]
            amax = second.amax(INPUT, histories[1], None)
            xq = usages_of(casting.activation((z, None), (scale, splits), gate, cast, amax), cast)
        else:
            h, z = planned.gated(*p, *gate, keep_z)
            xq = second.usages(INPUT, h, splits, None, histories[1], None, (True, False))

        wq = second.weight_usages(w2, cached[1], histories[1], keep_z)
        terms = (b2, scale if scale_bias and b2 is not None else None)
        p = second.forward_product(xq, wq, splits, w2.shape[1], features, *terms)
        y = planned.product(*p, tokens is None)

        ctx.save_for_backward(
            *kept,
            *_kept((None, None), xq, wq),
            z if keep_z else None,
            b2,
            scale,
            splits,
            tokens,
            rows,
        )
        ctx.fused = fused
        ctx.stages, ctx.needs, ctx.gate, ctx.scale_bias = stages, needs, gate, scale_bias
        ctx.keep_z, ctx.hidden, ctx.b1_dtype = keep_z, hidden, None if b1 is None else b1.dtype
        return y if tokens is None else combine(y, rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        kept1, kept2 = Kept(*saved[:_KEPT]), Kept(*saved[_KEPT : 2 * _KEPT])
        z, b2, scale, splits, tokens, rows = saved[2 * _KEPT :]
        del saved
        _release_saved(ctx)
        need_x, need_w1, need_w2, _, need_b2, need_scale = ctx.needs
        first, second = ctx.stages
        need_w1 = _wants_weight(ctx, first, need_w1, 1)
        need_w2 = _wants_weight(ctx, second, need_w2, 2)
        dx = dw1 = dw2 = db1 = db2 = ds = None
        routing = None if tokens is None else (tokens, rows)
        # A cast gathers as it reads, so with one only the bias needs a sorted copy.
        casts = len(second.settings.casts) > 0
        sorted_dy = spread(dy, rows) if routing and (b2 is not None or not casts) else dy
        if need_b2:
            db2 = bias_gradient(sorted_dy, scale if ctx.scale_bias else None, splits, b2.dtype)
        if not ctx.keep_z:
            return dx, dw1, dw2, db1, db2, *[None] * 10

        source = (dy, splits, routing) if casts else (sorted_dy, splits, None)
        dyq = second.usages(GRADIENT, *source, second.history(), None, (True, need_w2))
        dyq = second.recorded(dyq, kept2)
        pairs, width = z.shape
        wanted = (need_x, need_w1)
        # With only biases or scales to train, there is nothing to cast.
        through = _fused_gradient if ctx.fused and (need_x or need_w1) else _gradient
        p = second.backward_product(dyq, kept2, splits, width // 2, dy.shape[1], scale)
        dzq, kept2, sums, db1 = through(ctx, p, z, kept2.x_amax, wanted, need_w2)
        del p, z
        if need_w2:
            dw2 = second.weight_gradient(dyq, kept2, None, splits, pairs)
        if need_scale:
            with_bias = ctx.scale_bias and b2 is not None
            ds = (sums + _row_dots(sorted_dy, b2, splits) if with_bias else sums).to(scale.dtype)
        del dyq, source, sorted_dy, kept2

        if need_x or need_w1:
            dzq = first.recorded(dzq, kept1)
        if need_x:
            p = first.backward_product(dzq, kept1, splits, ctx.hidden, width, None)
            dx = planned.product(*p, tokens is None)
            dx = dx if tokens is None else combine(dx, rows)
            del p
        if need_w1:
            kept1 = Kept(kept1.x, kept1.x_scales, kept1.x_amax, None, None, None)
            dw1 = first.weight_gradient(dzq, kept1, routing, splits, pairs)
        return dx, dw1, dw2, db1, db2, ds, *[None] * 9
