"""The arguments of the norms' planned ops, and their results' shapes. Safe on symbolic sizes."""

import math
from typing import Any, NamedTuple

import torch

from steadfuse.ops.quant import checks
from steadfuse.ops.quant.checks import NOTHING
from steadfuse.ops.softmax.checks import check_float
from steadfuse.runtime.plan import Output, TensorLike


class Norm(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    bias: Any
    eps: Any
    offset: Any  # Added to the weight
    centred: bool


NORM = (
    "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, float offset, "
    "bool centred"
)
FIELDS = len(Norm._fields)


def _require(name: str, x: TensorLike | None, shape: Any) -> None:
    if x is not None:
        check_float(name, x)
        if tuple(x.shape) != tuple(shape):
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")


def forward(*args: Any) -> list[Output]:
    """y, x + residual, and each row's scale and mean"""
    x, residual, weight, bias, _, _, centred = args
    _require("residual", residual, x.shape)
    _require("weight", weight, x.shape[-1:])
    _require("bias", bias, x.shape[-1:])
    y = Output(
        x.shape, x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    )
    column = Output((math.prod(x.shape[:-1]),), torch.float32)
    return [y, NOTHING if residual is None else y, column, column if centred else NOTHING]


def cast_forward(*args: Any) -> list[Output]:
    """The same, with what a cast gives in y's place"""
    y, *rest = forward(*args[:FIELDS])
    rows = Output((math.prod(y.shape[:-1]), y.shape[-1]), y.dtype)
    usages = checks.quantize(rows, None, None, None, True, args[FIELDS], False, *args[FIELDS + 1 :])
    return [*usages, *rest]


def backward(
    dy: TensorLike,
    d_total: TensorLike | None,
    x: TensorLike,
    weight: TensorLike | None,
    scales: TensorLike,
    means: TensorLike | None,
    offset: Any,
    need_weight: bool,
    bias_dtype: torch.dtype | None,
) -> list[Output]:
    """The gradients of x, the weight and the bias"""
    return [
        Output(x.shape, x.dtype),
        Output(weight.shape, weight.dtype) if weight is not None and need_weight else NOTHING,
        NOTHING if bias_dtype is None else Output(x.shape[-1:], bias_dtype),
    ]
