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
def _row_sums(along: tl.tensor, level: tl.tensor, CENTRED: tl.constexpr) -> tl.tuple:
    """Both in one reduction, which halves the barriers."""
    if CENTRED:
        along, level = tl.sum(tl.join(along, level), 1, keep_dims=True).split()
        sums: tl.tuple = (along, level)
    else:
        sums = (tl.sum(along, 1, keep_dims=True), 0.0)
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
    along, level = tl.zeros((1, COLS), tl.float32), tl.zeros((1, COLS), tl.float32)
    for column in range(0, x[2], COLS):
        u, _, g, _scale = _read(x, dy, stats, parameters, (row, column), 1, COLS, ALIGN)
        along, level = along + g * u, level + g
    sums = _row_sums(along, level, len(stats) == 2)
    for i in tl.static_range(len(stats)):
        store_tile(row_sums[i], (row, 0), sums[i], 1)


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
    CHUNKS: tl.constexpr,
    ALIGN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """A program holds CHUNKS times COLS of a row, so that its length need not be near a power of
    two. It prefetches AHEAD turns. `d_weight` and `d_bias` get a row from each program."""
    program, first = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * (CHUNKS * COLS)
    step, zeros = tl.num_programs(0) * ROWS, tl.zeros((ROWS, COLS), tl.float32)
    share = 1 / tl.cast(x[2], tl.float32)
    for_weight, for_bias = (zeros,) * CHUNKS, (zeros,) * CHUNKS
    for turn in range(tl.cdiv(x[1] - program * ROWS, step)):
        row = program * ROWS + turn * step.to(tl.int64)
        if AHEAD > 0:
            _prefetch(x, row + step * AHEAD, ROWS)
            _prefetch(dy, row + step * AHEAD, ROWS)
            if d_total is not None:
                _prefetch(d_total, row + step * AHEAD, ROWS)
        held: tl.tuple = ()
        weights: tl.tuple = ()
        biases: tl.tuple = ()
        along, level = zeros, zeros
        for i in tl.static_range(CHUNKS):
            corner = (row, first + i * COLS)
            u, gradient, g, scale = _read(x, dy, stats, parameters, corner, ROWS, COLS, ALIGN)
            along, level = along + g * u, level + g
            held += ((u, g),)
            weights += (for_weight[i] + gradient * u,)
            biases += (for_bias[i] + gradient,)
        for_weight, for_bias = weights, biases
        if row_sums is None:
            sums = _row_sums(along, level, len(stats) == 2)
        else:
            mean, product = statistics(row_sums, row, ROWS, 1)
            sums = (product, mean)
        for i in tl.static_range(CHUNKS):
            corner = (row, first + i * COLS)
            result = (held[i][1] - held[i][0] * (sums[0] * share) - sums[1] * share) * scale
            if d_total is not None:
                result += load_tile(d_total, corner, ROWS, COLS, ALIGN).to(tl.float32)
            store_tile(dx, corner, result, ALIGN)
    for i in tl.static_range(CHUNKS):
        place = (program, first + i * COLS)
        if d_weight is not None:
            store_tile(d_weight, place, tl.sum(for_weight[i], 0, keep_dims=True), ALIGN)
        if d_bias is not None:
            store_tile(d_bias, place, tl.sum(for_bias[i], 0, keep_dims=True), ALIGN)
