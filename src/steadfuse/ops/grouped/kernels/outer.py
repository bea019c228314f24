"""The gradient of each member's weight: a^T b, over that member's rows."""

import triton
import triton.language as tl

from steadfuse.ops.grouped.kernels.operands import (
    add_product,
    inverse_scales,
    load,
    pieces_of,
    store,
    view_of,
)
from steadfuse.ops.grouped.kernels.schedule import FIELDS, entry


@triton.jit
def _factors(
    scales: tl.tuple,
    member: tl.tensor,
    corner: tl.tuple,
    padded: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    A_KIND: tl.constexpr,
    B_KIND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    left = inverse_scales(scales[0], member, corner[0], padded, ROWS, A_KIND, WIDTH, True)
    right = inverse_scales(scales[1], member, corner[1], padded, COLS, B_KIND, WIDTH, True)
    return left * tl.trans(right)


@triton.jit
def _count_steps(
    table_ptr: tl.tensor, first: tl.tensor, stop: tl.tensor, stride: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Of a program's tiles. An empty member's takes one, and so comes out as zeros."""
    steps = tl.zeros((128,), tl.int32)
    for start in range(first, stop, 128 * stride):
        turns = start + tl.arange(0, 128) * stride
        live = entry(table_ptr, tl.minimum(turns, stop - 1))[2]
        steps += tl.where(turns < stop, tl.maximum(tl.cdiv(live, STEP), 1), 0)
    return tl.sum(steps)


@triton.jit
def outer_kernel(
    a: tl.tuple,
    b: tl.tuple,
    scales: tl.tuple,
    out: tl.tuple,
    table_ptr: tl.tensor,
    ADD: tl.constexpr,
    A_KIND: tl.constexpr,
    B_KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    PIECE: tl.constexpr,
    TMA: tl.constexpr,
    TMA_STORE: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """With `scales`, a and b are columnwise usages.

    The grid's second axis deals the tiles out in waves. While some programs of the first are busy
    with a long member, the other multiprocessors go on to the later ones.
    """
    if scales is None:
        a_view, b_view = view_of(a, STEP, ROWS, TMA), view_of(b, STEP, COLS, TMA)
    else:
        a_view, b_view = view_of(a, ROWS, STEP, TMA), view_of(b, COLS, STEP, TMA)
    out_view = view_of(out, ROWS, PIECE, TMA_STORE)

    n_tiles, programs = tl.load(table_ptr), tl.num_programs(0)
    wave = tl.cdiv(n_tiles, programs * tl.num_programs(1)) * programs
    first = tl.program_id(1) * wave
    turn = first + tl.program_id(0)
    steps = _count_steps(table_ptr, turn, tl.minimum(first + wave, n_tiles), programs, STEP)

    # One loop over all steps, so that a tile's loads start during the one before. Triton flattens
    # nested loops only if the inner one has a fixed length.
    tile, k = (steps * 0,) * FIELDS, 0
    total = tl.zeros((ROWS, COLS), tl.float32)
    for _ in range(steps):
        if k == 0:
            tile = entry(table_ptr, turn)
            turn += programs
        member, row, live, padded, down, across = tile
        top, left = down * ROWS, across * COLS
        if scales is None:
            p = tl.trans(load(a_view, (0, row + k, live - k, top), STEP, ROWS, VECTOR))
            q = load(b_view, (0, row + k, live - k, left), STEP, COLS, VECTOR)
        else:
            at = tl.where(live > 0, padded + k, a[0][2]) // STEP * STEP  # Past the end are zeros.
            p = load(a_view, (0, top, 0, at), ROWS, STEP, VECTOR)
            q = tl.trans(load(b_view, (0, left, 0, at), COLS, STEP, VECTOR))
        if WIDTH > 1:
            factors = _factors(scales, member, (top, left), at, ROWS, COLS, A_KIND, B_KIND, WIDTH)
            total += tl.dot(p, q) * factors
        else:
            total = add_product(total, p, q, NARROW)

        is_last = k + STEP >= live
        k = tl.where(is_last, 0, k + STEP)
        if is_last:
            pieces = pieces_of(total, PIECE)
            for i in tl.static_range(len(pieces)):
                piece, spot = pieces[i], (member, top, 0, left + i * PIECE)
                if scales is not None and WIDTH == 1:
                    corner = (top, spot[3])
                    piece *= _factors(scales, member, corner, 0, ROWS, PIECE, A_KIND, B_KIND, 1)
                if ADD:
                    piece += load((out,), spot, ROWS, PIECE, ALIGN).to(tl.float32)
                store(out_view, spot, piece, ALIGN)
            total = tl.zeros((ROWS, COLS), tl.float32)
