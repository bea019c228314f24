"""The activation and its gradient, cast to FP8 under one scale for each tensor as they are made.

A *part* is (matrix, how far past its pointer it starts). A *target* is (rowwise part, columnwise
part, scales, amaxes, given amaxes), where a part or the last may be () for none. Gate and up, and
their gradients, are two parts or targets unless they alternate in runs of PAIRED columns.
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.cast import amax_of, infinity_as_nan
from steadfuse.ops.quant.kernels.measure import raise_to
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
def _is_unknown(targets: tl.tuple, member: tl.tensor) -> tl.tensor:
    unknown = member < 0
    for i in tl.static_range(len(targets)):
        if len(targets[i][4]) == 0:
            unknown |= member >= 0
        else:
            unknown |= (tl.load(targets[i][4][0] + member) > 0) == 0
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
        gradient = _read(dh, place, place[2], ROWS, COLS, RUN, 8).to(tl.float32)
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
    times the activation. To MEASURE is to find the amaxes alone, unless all are given.
    """
    if MEASURE:  # From the end, so that the cast finds its first tiles in L2
        for turn in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
            place = locate(n_tiles - 1 - turn, across, table_ptr, ROWS, COLS)
            if _is_unknown(targets, place[5]):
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
