"""The planned ops of the norms, and their derivative."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.norm import planning, problem, reference
from steadfuse.ops.norm.problem import FIELDS, NORM, Norm
from steadfuse.ops.quant.storage import CAST_SCHEMA, Cast
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.registry import OPS


def _save(ctx: Any, args: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    """Results after the first four are a cast's."""
    x, residual, weight, bias, _, ctx.offset, centred = args[:FIELDS]
    ctx.has_residual = residual is not None
    ctx.mark_non_differentiable(*results[2 if ctx.has_residual else 1 :])
    ctx.set_materialize_grads(False)
    normalised = results[1] if ctx.has_residual else x
    ctx.save_for_backward(normalised, weight, results[2], results[3] if centred else None)
    ctx.need_weight = weight is not None and weight.requires_grad
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None


def _gradient(ctx: Any, dy: Tensor | None, d_total: Tensor | None, *_: Any) -> Any:
    dx, d_weight, d_bias = d_total if ctx.has_residual else None, None, None
    if dy is not None:
        wanted = (ctx.need_weight, ctx.bias_dtype)
        dx, *sums = _backward(dy, dx, *ctx.saved_tensors, ctx.offset, *wanted)
        d_weight = sums[0] if ctx.need_weight else None
        d_bias = None if ctx.bias_dtype is None else sums[1]
    return dx, dx if ctx.has_residual else None, d_weight, d_bias, None, None, None


forward = OPS.planned(
    f"_norm({NORM}) -> (Tensor, Tensor, Tensor, Tensor)",
    outputs=problem.forward,
    launches=planning.forward,
    reference=reference.forward,
    gradient=Gradient(_save, _gradient),
)
_cast_forward = OPS.planned(
    f"_norm_quantize({NORM}, bool columnwise, {CAST_SCHEMA}) -> ({', '.join(['Tensor'] * 10)})",
    outputs=problem.cast_forward,
    launches=planning.cast_forward,
    reference=reference.cast_forward,
    keyed=Cast._fields,
)
_backward = OPS.planned(
    "_norm_backward(Tensor dy, Tensor? d_total, Tensor x, Tensor? weight, Tensor scales, "
    "Tensor? means, float offset, bool need_weight, ScalarType? bias_dtype)"
    " -> (Tensor, Tensor, Tensor)",
    outputs=problem.backward,
    launches=planning.backward,
    reference=reference.backward,
)


class CastNorm(torch.autograd.Function):
    """Its y has one element of memory, and is there for the gradient. The cast's results follow."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, form: Any, cast: Any
    ) -> Any:
        norm = Norm(x, residual, weight, bias, *form)
        *usages, total, scales, means = _cast_forward(*norm, *cast)
        like = x if residual is None else total
        y = like.new_empty_strided(like.shape, [0] * like.dim())
        results = (y, total, scales, means, *usages)
        _save(ctx, norm, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *_gradient(ctx, *gradients)[:4], None, None
