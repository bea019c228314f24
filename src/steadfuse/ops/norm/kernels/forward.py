"""y = (x - mean) * scale * (weight + offset) + bias, where scale = (variance + eps)^-1/2.

A row's first COLS values stay in registers. The rest of a LONG one is read for each step.
"""

import triton
import triton.language as tl

from steadfuse.ops.norm.kernels.terms import affine
from steadfuse.ops.quant.kernels.cast import amax_of, infinity_as_nan
from steadfuse.ops.quant.kernels.measure import raise_to
from steadfuse.ops.quant.kernels.places import load_tile, store_tile, window


@triton.jit
def _read(
    x: tl.tuple,
    total: tl.tuple,
    corner: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """A sum is rounded as it is stored, since the backward pass finds it so."""
    values = load_tile(x[0], corner, ROWS, COLS, ALIGN).to(tl.float32)
    if total is not None:
        values += load_tile(x[1], corner, ROWS, COLS, ALIGN).to(tl.float32)
        values = values.to(total[0].dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _squares(
    values: tl.tensor, mean: tl.tensor, count: tl.tensor, CENTRED: tl.constexpr
) -> tl.tensor:
    if CENTRED:
        values = tl.where(tl.arange(0, values.shape[1])[None, :] < count, values - mean, 0.0)
    return tl.sum(values * values, 1, keep_dims=True)


@triton.jit
def _write(
    values: tl.tensor,
    stats: tl.tuple,
    parameters: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    total: tl.tuple,
    amax_ptr: tl.tensor,
    corner: tl.tuple,
    ALIGN: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = values.shape[0]
    if total is not None:
        store_tile(total, corner, values, ALIGN)
    values = affine((values - stats[0]) * stats[1], parameters, corner[1], ALIGN)
    if y is not None:
        store_tile(y, corner, values, ALIGN)
    if amax_ptr is not None:
        inside = window(x, corner[0], corner[1], ROWS, ROWS, values.shape[1], 1, ALIGN)[1]
        amax = amax_of(tl.where(inside, infinity_as_nan(values), 0.0), None)
        # Few programs raise it, and thousands of atomics on one address would queue up.
        raise_to(amax_ptr, amax, amax > tl.load(amax_ptr))


@triton.jit
def norm_fwd_kernel(
    x: tl.tuple,
    y: tl.tuple,
    total: tl.tuple,
    stats: tl.tuple,
    parameters: tl.tuple,
    amax_ptr: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LONG: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """x is (input,), or (input, residual) with their `total`. Before a cast there is no y."""
    CENTRED: tl.constexpr = len(stats) == 2
    row, n = tl.program_id(0).to(tl.int64) * ROWS, x[0][2]
    held = _read(x, total, (row, 0), ROWS, COLS, ALIGN)
    mean = 0.0
    if CENTRED:
        mean = tl.sum(held, 1, keep_dims=True)
        if LONG:
            for column in range(COLS, n, COLS):
                mean += tl.sum(_read(x, total, (row, column), ROWS, COLS, ALIGN), 1, keep_dims=True)
        mean /= n
        store_tile(stats[1], (row, 0), mean, 1)

    squares = _squares(held, mean, n, CENTRED)
    if LONG:
        for column in range(COLS, n, COLS):
            values = _read(x, total, (row, column), ROWS, COLS, ALIGN)
            squares += _squares(values, mean, n - column, CENTRED)
    scale = tl.rsqrt(squares / n + eps)
    store_tile(stats[0], (row, 0), scale, 1)

    _write(held, (mean, scale), parameters, x[0], y, total, amax_ptr, (row, 0), ALIGN)
    if LONG:
        for column in range(COLS, n, COLS):
            values = _read(x, total, (row, column), ROWS, COLS, ALIGN)
            _write(
                values, (mean, scale), parameters, x[0], y, total, amax_ptr, (row, column), ALIGN
            )
