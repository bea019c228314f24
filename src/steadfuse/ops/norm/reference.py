"""The norms in plain PyTorch, in fp32."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.linear.ops import as_rows
from steadfuse.ops.norm.problem import FIELDS, Norm
from steadfuse.ops.quant.reference import quantize


def _weighted(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return x if weight is None else x * (weight.float() + offset)


def forward(*args: Any) -> tuple[Any, ...]:
    x, residual, weight, bias, eps, offset, centred = Norm(*args)
    total = x if residual is None else x + residual
    rows = as_rows(total).float()
    mean = rows.mean(1, keepdim=True) if centred else 0
    scale = ((rows - mean).square().mean(1, keepdim=True) + eps).rsqrt()
    y = _weighted((rows - mean) * scale, weight, offset) + (0 if bias is None else bias)
    return (
        y.reshape(x.shape),
        0 if residual is None else total,
        scale[:, 0],
        rows.mean(1) if centred else 0,
    )


def cast_forward(*args: Any) -> tuple[Any, ...]:
    y, *rest = forward(*args[:FIELDS])
    return *quantize(
        as_rows(y), None, None, None, True, args[FIELDS], False, *args[FIELDS + 1 :]
    ), *rest


def backward(
    dy: Tensor,
    d_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    scales: Tensor,
    means: Tensor | None,
    offset: float,
    need_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    gradient, scale = as_rows(dy).float(), scales[:, None]
    u = (as_rows(x).float() - (0 if means is None else means[:, None])) * scale
    g = _weighted(gradient, weight, offset)
    dx = g - u * (g * u).mean(1, keepdim=True) - (0 if means is None else g.mean(1, keepdim=True))
    return (
        (dx * scale).reshape(x.shape) + (0 if d_total is None else d_total),
        (gradient * u).sum(0) if weight is not None and need_weight else 0,
        0 if bias_dtype is None else gradient.sum(0),
    )
