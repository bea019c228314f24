"""With u = (x - mean) * scale and g = dy * (weight + offset):

    dx = scale * (g - u * mean(g * u) - mean(g)) + d_total

RMSNorm has no mean(g). A program adds dy * u and dy over its rows, for the weight and the bias.
"""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import prefetch_bytes
from steadfuse.ops.norm.kernels.terms import statistics, weighted
from steadfuse.ops.quant.kernels.places import load_tile, store_tile


@triton.jit
def _read(
    x: tl.tuple,
    dy: tl.tuple,
    stats: tl.tuple,
    parameters: tl.tuple,
    corner: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """(u, dy, g, scale)"""
    values = load_tile(x, corner, ROWS, COLS, ALIGN).to(tl.float32)
    gradient = load_tile(dy, corner, ROWS, COLS, ALIGN).to(tl.float32)
    mean, scale = statistics(stats, corner[0], ROWS, 1)
    return (
        (values - mean) * scale,
        gradient,
        weighted(gradient, parameters, corner[1], ALIGN),
        scale,
    )


@triton.jit
def _row_sums(u: tl.tensor, g: tl.tensor, CENTRED: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = (tl.sum(g * u, 1, keep_dims=True),)
    if CENTRED:
        sums += (tl.sum(g, 1, keep_dims=True),)
    else:
        sums += (0.0,)
    return sums


@triton.jit
def norm_sums_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    stats: tl.tuple,
    parameters: tl.tuple,
    row_sums: tl.tuple,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """For a row that is too long to hold. `row_sums` has the form of the statistics."""
    row = tl.program_id(0).to(tl.int64)
    along, level = tl.zeros((1, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for column in range(0, x[2], COLS):
        u, _, g, _scale = _read(x, dy, stats, parameters, (row, column), 1, COLS, ALIGN)
        sums = _row_sums(u, g, len(stats) == 2)
        along, level = along + sums[0], level + sums[1]
    for i in tl.static_range(len(stats)):
        store_tile(row_sums[i], (row, 0), (along, level)[i], 1)


@triton.jit
def _prefetch(x: tl.tuple, row: tl.tensor, ROWS: tl.constexpr) -> None:
    """x is contiguous."""
    size = x[2] * (x[0].dtype.element_ty.primitive_bitwidth // 8)
    prefetch_bytes(x[0].to(tl.int64) + row * size, tl.minimum(x[1] - row, ROWS).to(tl.int32) * size)


@triton.jit
def norm_bwd_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    d_total: tl.tuple,
    stats: tl.tuple,
    parameters: tl.tuple,
    row_sums: tl.tuple,
    dx: tl.tuple,
    d_weight: tl.tuple,
    d_bias: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`d_weight` and `d_bias` get a row from each program. It prefetches AHEAD turns."""
    program, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * COLS
    step = tl.num_programs(0) * ROWS
    for_weight, for_bias = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for turn in range(tl.cdiv(x[1] - program * ROWS, step)):
        row = program * ROWS + turn * step.to(tl.int64)
        if AHEAD > 0:
            _prefetch(x, row + step * AHEAD, ROWS)
            _prefetch(dy, row + step * AHEAD, ROWS)
            if d_total is not None:
                _prefetch(d_total, row + step * AHEAD, ROWS)
        u, gradient, g, scale = _read(x, dy, stats, parameters, (row, column), ROWS, COLS, ALIGN)
        if d_total is not None:
            passed = load_tile(d_total, (row, column), ROWS, COLS, ALIGN)
        for_weight += gradient * u
        for_bias += gradient
        if row_sums is None:
            along, level = _row_sums(u, g, len(stats) == 2)
        else:
            level, along = statistics(row_sums, row, ROWS, 1)
        result = (g - u * (along / x[2]) - level / tl.cast(x[2], tl.float32)) * scale
        if d_total is not None:
            result += passed.to(tl.float32)
        store_tile(dx, (row, column), result, ALIGN)
    if d_weight is not None:
        store_tile(d_weight, (program, column), tl.sum(for_weight, 0, keep_dims=True), ALIGN)
    if d_bias is not None:
        store_tile(d_bias, (program, column), tl.sum(for_bias, 0, keep_dims=True), ALIGN)
