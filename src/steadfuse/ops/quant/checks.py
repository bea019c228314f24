"""Validates the planned ops' arguments, and describes their results."""

from typing import Any

import torch

from steadfuse.ops.quant import storage
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.storage import FORMATS, Cast
from steadfuse.ops.softmax.checks import check_float
from steadfuse.runtime.plan import Output, TensorLike, round_up

NOTHING = Output((0,), torch.uint8)


def members_of(splits: TensorLike | None, rows: int) -> int | None:
    if splits is None:
        return None
    if splits.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"splits must be int32 or int64, got {splits.dtype}")
    if len(splits.shape) != 1 or not 1 <= splits.shape[0] <= storage.MOST_MEMBERS:
        raise ValueError(
            f"splits must be a vector of 1 to {storage.MOST_MEMBERS} row counts, "
            f"got shape {list(splits.shape)}"
        )
    if rows > storage.MOST_GROUPED_ROWS:
        raise ValueError(f"a group has at most {storage.MOST_GROUPED_ROWS} rows, got {rows}")
    return splits.shape[0]


def rows_of(x: TensorLike, index: TensorLike | None) -> int:
    return (x if index is None else index).shape[0]


def _require(name: str, tensor: TensorLike, expected: Output) -> None:
    if tensor.dtype != expected.dtype or tuple(tensor.shape) != tuple(expected.shape):
        raise ValueError(
            f"{name} must be {expected.dtype} of shape {list(expected.shape)}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )


def quantize(
    x: TensorLike,
    splits: TensorLike | None,
    amax: TensorLike | None,
    index: TensorLike | None,
    rowwise: bool,
    columnwise: bool,
    bias_gradient: bool,
    *settings: Any,
) -> list[Output]:
    """Each usage's values and scales, the amax, the column sums, and a group's offsets.

    The scale of a whole tensor is in the rowwise usage's place, whichever are asked for.
    """
    check_float("x", x)
    cast, rows, cols = Cast(*settings), rows_of(x, index), x.shape[1]
    members = members_of(splits, rows)
    whole = storage.scales_output(TENSOR, (rows, cols), members, False, False)
    if amax is not None:
        _require("amax", amax, whole)
    results = []
    for turned, wanted in enumerate((rowwise, columnwise)):
        down, along = storage.usage_shape(rows, cols, members, bool(turned))
        down, along = round_up(down, cast.row_multiple), round_up(along, cast.column_multiple)
        data = Output((down if turned or members is None else rows, along), FORMATS[cast.fp8])
        scales = storage.scales_output(cast.kind, (down, along), members, turned > 0, cast.swizzle)
        kept = not turned if cast.kind == TENSOR else wanted
        results += [data if wanted else NOTHING, scales if kept else NOTHING]
    sums = Output((cols,) if members is None else (members, cols), x.dtype)
    return [
        *results,
        whole if cast.kind == TENSOR else NOTHING,
        sums if bias_gradient else NOTHING,
        NOTHING if members is None else Output((3, members + 1), torch.int64),
    ]


def dequantize(
    data: TensorLike,
    scales: TensorLike,
    splits: TensorLike | None,
    rows: int,
    kind: int,
    columnwise: bool,
    swizzled: bool,
    dtype: torch.dtype,
) -> list[Output]:
    check_float("dtype", Output((), dtype))
    if data.dtype not in FORMATS or len(data.shape) != 2:
        raise TypeError(f"data must be a matrix in FP8, got {data.dtype} {list(data.shape)}")
    cols, members = data.shape[0 if columnwise else 1], members_of(splits, rows)
    shape = storage.usage_shape(rows, cols, members, columnwise)
    _require("data", data, Output(shape if columnwise else (rows, cols), data.dtype))
    _require("scales", scales, storage.scales_output(kind, shape, members, columnwise, swizzled))
    return [Output((rows, cols), dtype)]


def swizzle(
    scales: TensorLike,
    splits: TensorLike | None,
    rows: int,
    out_rows: int,
    out_cols: int,
    columnwise: bool,
    compact: bool,
    inverse: bool,
) -> list[Output]:
    members_of(splits, rows)
    return [Output((out_rows, out_cols), torch.uint8)]
