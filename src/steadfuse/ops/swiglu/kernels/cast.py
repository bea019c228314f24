"""The activation and its gradient, cast to FP8 under one scale for each tensor as they are made.

A *part* is (matrix, how far past its pointer it starts). A *target* is (rowwise part, columnwise
part, scales, amaxes, given amaxes), where a part or the last may be () for none. Gate and up, and
their gradients, are two parts or targets unless they alternate in runs of PAIRED columns.
"""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import prefetch_bytes
from steadfuse.ops.quant.kernels.cast import amax_of, infinity_as_nan
from steadfuse.ops.quant.kernels.measure import any_unknown, raise_to
from steadfuse.ops.quant.kernels.places import TENSOR, dealt, locate, window
from steadfuse.ops.quant.kernels.quantize import write_usage
from steadfuse.ops.swiglu.kernels import gate


@triton.jit
def _matrix(part: tl.tuple) -> tl.tuple:
    x, start = part
    return x[0] + start // 16 * 16, x[1], x[2], x[3], x[4]


@triton.jit
def _read(
    x: tl.tuple,
    place: tl.tuple,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Its rows stay dealt out until they are cast."""
    pointers, inside = window(x, place[0], column, place[3], ROWS, COLS, 1, ALIGN, RUN)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _prefetch(x: tl.tuple, place: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    """Its share of later rows. x is (pointer, bytes, features, bytes for each, how far ahead)."""
    start = (place[0] * x[2] + place[2] * ROWS) * x[3] + x[4]
    size = tl.minimum(tl.maximum(x[1] - start, 0), ROWS * COLS * x[3])
    prefetch_bytes(x[0].to(tl.int64) + start, size.to(tl.int32))


@triton.jit
def _any_unknown(targets: tl.tuple, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    unknown = stop < 0
    for i in tl.static_range(len(targets)):
        unknown |= any_unknown(targets[i][4][0], first, stop)
    return unknown


@triton.jit
def _write(
    values: tl.tensor,
    target: tl.tuple,
    place: tl.tuple,
    MEASURE: tl.constexpr,
    NATIVE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    values = infinity_as_nan(values)
    if MEASURE or len(target[4]) > 0:
        raise_to(target[3] + place[5], amax_of(values, None), None)
    if not MEASURE:
        values = dealt(values, values.shape[0] // RUN)
        for i in tl.static_range(2):
            if len(target[i]) > 0:
                tile, usage = (
                    tl.trans(values) if i == 1 else values,
                    (_matrix(target[i]), target[2]),
                )
                write_usage(tile, usage, place, None, i == 1, TENSOR, 1, False, False, NATIVE, RUN)


@triton.jit
def _tile(
    z: tl.tuple,
    dh: tl.tuple,
    row_scale: tl.tuple,
    targets: tl.tuple,
    column_sums: tl.tuple,
    row_sums: tl.tuple,
    place: tl.tuple,
    glu: tl.tuple,
    PAIRED: tl.constexpr,
    CLAMPED: tl.constexpr,
    MEASURE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = 2 // len(z)
    first = place[2] * SPAN
    parts: tl.tuple = ()
    for i in tl.static_range(len(z)):
        parts += (_read(_matrix(z[i]), place, first, ROWS, SPAN * COLS, RUN, 8),)
    scale = 1.0
    if row_scale is not None:
        scale = _read(row_scale, place, first * 0, ROWS, 1, RUN, 1).to(tl.float32)
    if dh is None:
        active = gate.activation(gate.separated(parts, PAIRED), 1.0, glu, CLAMPED)
    else:
        # A thread reads as many of these as it has pairs.
        gradient = _read(dh, place, place[2], ROWS, COLS, RUN, 8 // SPAN).to(tl.float32)
        parts = gate.separated(parts, PAIRED)
        d_gate, d_up, active = gate.gradients(gradient, parts, scale, glu, CLAMPED)
        if row_sums is not None:
            pointers, inside = window(
                row_sums, place[0], place[2] // COLS, place[4], ROWS, 1, 0, 1, RUN
            )
            tl.store(pointers, tl.sum(gradient * active, 1, keep_dims=True), mask=inside)
        dz = gate.interleaved((d_gate, d_up), PAIRED)
        moved = (place[0], place[1], first, place[3], place[4], place[5], place[6], place[7])
        for i in tl.static_range(len(z)):
            if column_sums is not None:
                at, real = window(
                    _matrix(column_sums[i]), place[1] // ROWS, first, 1, 1, SPAN * COLS, 1, 1
                )
                tl.store(at, tl.sum(dz[i], 0, keep_dims=True), mask=real)
            _write(dz[i], targets[i], moved, MEASURE, NATIVE, RUN)
    if dh is None or len(targets) > len(z):
        _write(active * scale, targets[len(targets) - 1], place, MEASURE, NATIVE, RUN)


@triton.jit
def swiglu_cast_kernel(
    z: tl.tuple,
    dh: tl.tuple,
    row_scale: tl.tuple,
    targets: tl.tuple,
    column_sums: tl.tuple,
    row_sums: tl.tuple,
    table_ptr: tl.tensor,
    across: tl.tuple,
    n_tiles: tl.tensor,
    members: tl.tensor,
    ahead: tl.tuple,
    glu: tl.tuple,
    PAIRED: tl.constexpr,
    CLAMPED: tl.constexpr,
    MEASURE: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """With `dh`, the first targets are z's gradient. One more is the activation times `row_scale`.

    Each tile has a part of the sums: down the columns of z's gradient, and along the rows of dh
    times the activation. To MEASURE is to find the amaxes alone. With a count of `members`, every
    target is given amaxes, and only a member that lacks one is measured.
    """
    if MEASURE:  # From the end, so that the cast finds its first tiles in L2
        stop = n_tiles
        if members is not None:
            stop = tl.where(_any_unknown(targets, members * 0, members), n_tiles, 0)
        for turn in range(tl.program_id(0), stop, tl.num_programs(0)):
            place = locate(n_tiles - 1 - turn, across, table_ptr, ROWS, COLS)
            unknown = True
            if members is not None:
                unknown = _any_unknown(targets, place[5], place[5] + 1)
            if unknown:
                _tile(
                    z,
                    dh,
                    row_scale,
                    targets,
                    None,
                    None,
                    place,
                    glu,
                    PAIRED,
                    CLAMPED,
                    True,
                    NATIVE,
                    ROWS,
                    COLS,
                    RUN,
                )
    else:
        place = locate(tl.program_id(0), across, table_ptr, ROWS, COLS)
        if ahead is not None:
            for i in tl.static_range(len(ahead)):
                _prefetch(ahead[i], place, ROWS, COLS)
        _tile(
            z,
            dh,
            row_scale,
            targets,
            column_sums,
            row_sums,
            place,
            glu,
            PAIRED,
            CLAMPED,
            False,
            NATIVE,
            ROWS,
            COLS,
            RUN,
        )
