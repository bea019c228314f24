"""`linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.cross_entropy import chunks
from steadfuse.ops.cross_entropy.planned import scaled
from steadfuse.ops.grouped.checks import require, require_floats
from steadfuse.ops.linear.accumulation import refuse_second_derivative
from steadfuse.ops.linear.ops import as_rows, needs_of, output_dtype
from steadfuse.ops.softmax.checks import check_scores

_REDUCTIONS = ("mean", "sum", "none")
_LIFT = 2.0**14  # Keeps a small probability within float16's range.


def _operands(x: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


def _scaled(gradients: Any, factor: Tensor, dtypes: Any) -> tuple[Any, ...]:
    """A dtype of None is for one that is not needed."""
    pairs = zip(gradients, dtypes, strict=True)
    return *[None if dtype is None else scaled(g, factor, dtype) for g, dtype in pairs], *[None] * 4


class _Sum(torch.autograd.Function):
    """The gradients are known up to one factor, so the forward pass works them out."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        target: Tensor,
        form: Any,
        dtype: Any,
        dtypes: Any,
    ) -> Tensor:
        needs = [wanted is not None for wanted in dtypes]
        # Early on, every target's gradient is near smoothing - 1. This keeps that exact.
        ctx.lift = _LIFT / max(1 - form[1], 0.5)
        lift = x.new_full(x.shape[:1], ctx.lift, dtype=torch.float32) if any(needs) else None
        loss, *gradients = chunks.run(
            *_operands(x, weight, bias, dtype), target, lift, *form, *needs
        )
        ctx.save_for_backward(*gradients)
        ctx.dtypes = dtypes
        return loss.sum()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> Any:
        refuse_second_derivative()
        return _scaled(ctx.saved_tensors, d_loss / ctx.lift, ctx.dtypes)


class _Each(torch.autograd.Function):
    """Each token has a factor of its own, so the backward pass makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        target: Tensor,
        form: Any,
        dtype: Any,
        dtypes: Any,
    ) -> Any:
        ctx.save_for_backward(x, weight, bias, target)
        ctx.form, ctx.dtype, ctx.dtypes = form, dtype, dtypes
        operands = _operands(x, weight, bias, dtype)
        return chunks.run(*operands, target, None, *form, False, False, False)[0]

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> Any:
        refuse_second_derivative()
        x, weight, bias, target = ctx.saved_tensors
        unit = torch.cat([d_loss.abs(), d_loss.new_full((1,), 1e-30)]).max() / _LIFT
        needs = [wanted is not None for wanted in ctx.dtypes]
        operands = _operands(x, weight, bias, ctx.dtype)
        _, *gradients = chunks.run(*operands, target, d_loss / unit, *ctx.form, *needs)
        return _scaled(gradients, unit, ctx.dtypes)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target)` in fp32, without all of the logits.

    With a reduction, the backward pass keeps the gradients in fp32. See docs/layers.md.

    Args:
        x: [..., features]
        weight, bias: [classes, features] and [classes]
        target: [...], integers. One that is no class and not `ignore_index` gives NaN.
        reduction: "mean" over the targets that are not ignored, "sum" or "none".
    """
    check_scores("weight", weight, 2, "[classes, features]")
    if weight.shape[0] == 0:
        raise ValueError(f"weight must have a class, got shape {list(weight.shape)}")
    dtype = output_dtype(x, weight, "x")
    require("target", target, x.shape[:-1], x.device)
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target must be int32 or int64, got {target.dtype}")
    if bias is not None:
        require_floats("bias", bias, weight.shape[:1], x.device)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, got {reduction!r}")
    if not isinstance(ignore_index, (int, torch.SymInt)):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    if not isinstance(label_smoothing, (int, float)) or not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}")

    tensors: list[Any] = [x, weight, bias]
    pairs = zip(tensors, needs_of(*tensors), strict=True)
    dtypes = [t.dtype if need else None for t, need in pairs]
    args = (
        as_rows(x),
        weight,
        bias,
        target.flatten(),
        (ignore_index, label_smoothing),
        dtype,
        dtypes,
    )
    if reduction == "none":
        return _Each.apply(*args).view(target.shape)  # type: ignore[no-any-return]
    total: Tensor = _Sum.apply(*args)
    return total if reduction == "sum" else total / (target != ignore_index).sum().clamp(min=1)
