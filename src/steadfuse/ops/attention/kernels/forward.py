"""The forward pass: a tile of queries meets its keys in turn, under a running softmax."""

import triton
import triton.language as tl

from steadfuse.ops.attention.kernels import operands, schedule, scores
from steadfuse.ops.attention.kernels.band import bounds, on_edge, reach, within
from steadfuse.ops.layout.kernels import divide


@triton.jit
def attention_fwd_kernel(
    out: tl.tuple,
    lse_ptr: tl.tensor,
    details: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sink: tl.tuple,
    terms: tl.tuple,
    dropout: tl.tuple,
    table_ptr: tl.tensor,
    order: tl.tuple,
    sizes: tl.tuple,
    group: tl.tuple,
    band: tl.tuple,
    D_QK: tl.constexpr,
    D_V: tl.constexpr,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """`sizes` is (heads, queries, keys), and `group` the query heads of one key head."""
    place, room, span, _ = schedule.locate(table_ptr, order, sizes, ROWS, False)
    batch, head, first = place
    q_start, queries, k_start, keys = span
    kv_head, _ = divide(head, group)
    rows = first + tl.arange(0, ROWS)
    k_stream = operands.stream(k, batch, kv_head + 1, k_start, keys, STEP, D_QK, TMA)
    v_stream = operands.stream(v, batch, kv_head + 1, k_start, keys, STEP, D_V, TMA)
    q_tile = operands.load(q, place, q_start, queries, ROWS, D_QK)

    peak = tl.full((ROWS,), scores.HIDDEN, tl.float32)  # In base 2 if PLAIN
    total = tl.zeros((ROWS,), tl.float32)
    mixed = operands.zeros(ROWS, D_V)
    start, stop = reach(first, span, band, ROWS, False)
    for col in range(start, stop, STEP):
        i, j = rows[:, None], col + tl.arange(0, STEP)[None, :]
        s = operands.all_dots(q_tile, operands.fetch(k_stream, kv_head, col, STEP, D_QK, TMA))
        s = scores.adjusted(s, batch, head, i, j, span, sizes, band, terms, PLAIN, ALIGN)
        if on_edge(first, col, span, band, ROWS, STEP, False):
            s = tl.where(within(j, bounds(i, span, band, False)), s, scores.HIDDEN)

        top = tl.maximum(peak, tl.max(s, 1) * (terms[0] * scores.LOG2E if PLAIN else 1.0))
        shift = scores.finite(top)
        p = scores.probabilities(s, shift[:, None], 1.0, terms[0], PLAIN, q[0].dtype.element_ty)
        decay = tl.exp2((peak - shift) * (1.0 if PLAIN else scores.LOG2E))
        peak, total = top, total * decay + tl.sum(p, 1)
        if dropout is not None:
            p = tl.where(scores.kept(dropout, batch, head, i, j, span, sizes), p, 0.0)
        v_tile = operands.fetch(v_stream, kv_head, col, STEP, D_V, TMA)
        mixed = operands.add_product(operands.scaled(mixed, decay[:, None]), p, v_tile)

    if PLAIN:
        peak *= 1 / scores.LOG2E
    factor, coarse, fine = scores.normaliser(peak, total, sink, head)
    if dropout is not None:
        factor *= dropout[2]
    operands.store(out, place, q_start, room, operands.scaled(mixed, factor[:, None]), D_V)
    at = operands.row_index(place, q_start, sizes) + tl.arange(0, ROWS)
    lse = coarse + fine
    tl.store(lse_ptr + at, lse, mask=rows < room)
    if details is not None:
        gain = tl.exp(scores.finite(lse) - scores.finite(coarse) - fine)
        tl.store(details[0] + at, gain, mask=rows < room)
        tl.store(details[0] + details[1] + at, peak, mask=rows < room)
