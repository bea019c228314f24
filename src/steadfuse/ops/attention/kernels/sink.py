"""A sink on top of a backend that has none.

Its output and log-sum-exp are corrected. Given those, its own backward pass is exact for
q, k and v, and only the sink's gradient is left.
"""

import triton
import triton.language as tl

from steadfuse.ops.attention.kernels import operands, schedule, scores


@triton.jit
def _rows(order: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """This program's tile, where its rows are in the log-sum-exp, and which of them exist."""
    place, room, span, _ = schedule.locate(None, order, sizes, ROWS, False)
    at = operands.row_index(place, span[0], sizes) + tl.arange(0, ROWS)
    ours = place[2] + tl.arange(0, ROWS) < room
    return place, span[0], room, at, ours


@triton.jit
def add_sink_kernel(
    new_out: tl.tuple,
    new_lse_ptr: tl.tensor,
    out: tl.tuple,
    lse_ptr: tl.tensor,
    sink: tl.tuple,
    order: tl.tuple,
    sizes: tl.tuple,
    D_V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place, start, room, at, ours = _rows(order, sizes, ROWS)
    lse = tl.load(lse_ptr + at, mask=ours, other=0.0)
    tile = operands.load(out, place, start, room, ROWS, D_V)
    factor, coarse, fine = scores.normaliser(lse, tl.full((ROWS,), 1.0, tl.float32), sink, place[1])
    operands.store(new_out, place, start, room, operands.scaled(tile, factor[:, None]), D_V)
    tl.store(new_lse_ptr + at, coarse + fine, mask=ours)


@triton.jit
def sink_rows_kernel(
    sink_terms: tl.tuple,
    dout: tl.tuple,
    out: tl.tuple,
    lse_ptr: tl.tensor,
    sink: tl.tuple,
    order: tl.tuple,
    sizes: tl.tuple,
    D_V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place, start, room, at, ours = _rows(order, sizes, ROWS)
    lse = tl.load(lse_ptr + at, mask=ours, other=0.0)
    delta = operands.row_dots(
        operands.load(dout, place, start, room, ROWS, D_V),
        operands.load(out, place, start, room, ROWS, D_V),
    )
    scores.store_sink_terms(sink_terms, at, ours, sink, place[1], (delta, lse, 1.0))
