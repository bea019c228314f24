"""Validates softmax arguments and describes the results. Safe on symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from steadfuse.ops.softmax.triangle import BOTTOM_RIGHT, NONE
from steadfuse.runtime.plan import Output, TensorLike

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_scores(name: str, x: object, rank: int, form: str) -> None:
    """For the interfaces that take one rank alone. The dispatcher lets None pass as a tensor."""
    if not isinstance(x, torch.Tensor):
        raise not_a_tensor(name, x)
    check_float(name, x)
    check_rank(name, x, rank, form)


def check_rows(name: str, x: object) -> None:
    if not isinstance(x, torch.Tensor):
        raise not_a_tensor(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got shape []")
    check_float(name, x)


def check_float(name: str, x: TensorLike) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")


def check_rank(name: str, x: TensorLike, rank: int, form: str) -> None:
    if len(x.shape) != rank:
        raise ValueError(f"{name} must be {form}, got shape {list(x.shape)}")


def check_alike(name: str, x: TensorLike, other_name: str, other: TensorLike) -> None:
    if x.dtype != other.dtype:
        raise TypeError(f"{name} is {x.dtype}, but {other_name} is {other.dtype}")
    if tuple(x.shape) != tuple(other.shape):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but {other_name} has {list(other.shape)}"
        )


def check_mask(mask: TensorLike, x: TensorLike) -> None:
    if mask.dtype != torch.bool and mask.dtype != torch.uint8:
        raise TypeError(f"mask must be bool or uint8, with True hiding, got {mask.dtype}")
    check_broadcasts("mask", mask, x.shape, "the scores'")


def check_broadcasts(name: str, x: TensorLike, shape: Sequence[int], whose: str) -> None:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(x.shape) > len(shape) or any(m != 1 and m != n for m, n in sizes):
        raise ValueError(
            f"{name} of shape {list(x.shape)} does not broadcast to {whose} {list(shape)}"
        )


def check_sink(sink: TensorLike, heads: int) -> None:
    check_float("sink", sink)
    if len(sink.shape) != 1 or sink.shape[0] != heads:
        raise ValueError(
            f"sink must hold one logit for each of {heads} heads, got shape {list(sink.shape)}"
        )


def _check_keys(name: str, x: TensorLike, triangle: int) -> None:
    check_float(name, x)
    if not NONE <= triangle <= BOTTOM_RIGHT:
        raise ValueError(f"triangle must be 0, 1 or 2, got {triangle}")
    if len(x.shape) < (2 if triangle else 1):
        form = "[..., queries, keys] for a causal softmax" if triangle else "[..., keys]"
        raise ValueError(f"{name} must be {form}, got shape {list(x.shape)}")


def forward(x: TensorLike, scale: Any, triangle: int, mask: TensorLike | None) -> list[Output]:
    _check_keys("x", x, triangle)
    if mask is not None:
        check_mask(mask, x)
    return [Output(x.shape, x.dtype)]


def sink_forward(
    x: TensorLike, scale: Any, triangle: int, mask: TensorLike | None, sink: TensorLike
) -> list[Output]:
    check_rank("x", x, 4, "[batch, heads, queries, keys] when there is a sink")
    check_sink(sink, x.shape[1])
    return [*forward(x, scale, triangle, mask), Output(x.shape[:3], torch.float32)]


def backward(dy: TensorLike, y: TensorLike, scale: Any, triangle: int) -> list[Output]:
    _check_keys("y", y, triangle)
    check_alike("dy", dy, "y", y)
    return [Output(y.shape, y.dtype)]


def sink_backward(
    dy: TensorLike, y: TensorLike, scale: Any, triangle: int, sink_prob: TensorLike
) -> list[Output]:
    check_rank("y", y, 4, "[batch, heads, queries, keys] when there is a sink")
    check_alike("sink_prob", sink_prob, "one for each row", Output(y.shape[:3], torch.float32))
    return [*backward(dy, y, scale, triangle), Output(y.shape[1:2], torch.float32)]
