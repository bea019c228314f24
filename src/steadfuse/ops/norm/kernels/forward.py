"""y = (x - mean) * scale * (weight + offset) + bias, where scale = (variance + eps)^-1/2.

A row's first CHUNKS times COLS values stay in registers. The rest of a LONG one is read for
each step.
"""

import triton
import triton.language as tl

from steadfuse.ops.norm.kernels.terms import affine
from steadfuse.ops.quant.kernels.cast import infinity_as_nan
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
    return values * values


@triton.jit
def _write(
    values: tl.tensor,
    stats: tl.tuple,
    parameters: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    total: tl.tuple,
    corner: tl.tuple,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Returns y's magnitudes."""
    ROWS: tl.constexpr = values.shape[0]
    if total is not None:
        store_tile(total, corner, values, ALIGN)
    values = affine((values - stats[0]) * stats[1], parameters, corner[1], ALIGN)
    if y is not None:
        store_tile(y, corner, values, ALIGN)
    inside = window(x, corner[0], corner[1], ROWS, ROWS, values.shape[1], 1, ALIGN)[1]
    return tl.where(inside, tl.abs(infinity_as_nan(values)), 0.0)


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
    CHUNKS: tl.constexpr,
    LONG: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """x is (input,), or (input, residual) with their `total`. Before a cast there is no y."""
    CENTRED: tl.constexpr = len(stats) == 2
    row, n = tl.program_id(0).to(tl.int64) * ROWS, x[0][2]
    held: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        held += (_read(x, total, (row, i * COLS), ROWS, COLS, ALIGN),)
    mean = 0.0
    if CENTRED:
        sums = held[0]
        for i in tl.static_range(1, CHUNKS):
            sums += held[i]
        if LONG:
            for column in range(CHUNKS * COLS, n, COLS):
                sums += _read(x, total, (row, column), ROWS, COLS, ALIGN)
        mean = tl.sum(sums, 1, keep_dims=True) / n
        store_tile(stats[1], (row, 0), mean, 1)

    squares = _squares(held[0], mean, n, CENTRED)
    for i in tl.static_range(1, CHUNKS):
        squares += _squares(held[i], mean, n - i * COLS, CENTRED)
    if LONG:
        for column in range(CHUNKS * COLS, n, COLS):
            values = _read(x, total, (row, column), ROWS, COLS, ALIGN)
            squares += _squares(values, mean, n - column, CENTRED)
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / n + eps)
    store_tile(stats[0], (row, 0), scale, 1)

    amax = tl.zeros((ROWS, COLS), tl.float32)
    for i in tl.static_range(CHUNKS):
        sizes = _write(held[i], (mean, scale), parameters, x[0], y, total, (row, i * COLS), ALIGN)
        amax = tl.maximum(amax, sizes)
    if LONG:
        for column in range(CHUNKS * COLS, n, COLS):
            values = _read(x, total, (row, column), ROWS, COLS, ALIGN)
            sizes = _write(values, (mean, scale), parameters, x[0], y, total, (row, column), ALIGN)
            amax = tl.maximum(amax, sizes)
    if amax_ptr is not None:
        # Few programs raise it, and thousands of atomics on one address would queue up.
        largest = tl.max(amax)
        raise_to(amax_ptr, largest, largest > tl.load(amax_ptr))
