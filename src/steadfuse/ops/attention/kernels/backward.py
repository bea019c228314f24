"""The backward pass. Each gradient has one writer, so there are no atomics and runs are identical.

With P the probabilities, dP = dO V^T and delta = rowsum(dO * O) - dLSE, the logits' gradient is
dS = P * (dP - delta).
"""

import triton
import triton.language as tl

from steadfuse.ops.attention.kernels import operands, saved, schedule, scores
from steadfuse.ops.attention.kernels.band import bounds, on_edge, reach, within
from steadfuse.ops.layout.kernels import divide


@triton.jit
def attention_dq_kernel(
    dq: tl.tuple,
    rows_saved: tl.tuple,
    sink_terms: tl.tuple,
    dout: tl.tuple,
    dlse_ptr: tl.tensor,
    out: tl.tuple,
    lse_ptr: tl.tensor,
    gain_ptr: tl.tensor,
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
    place, room, span, slot = schedule.locate(table_ptr, order, sizes, ROWS, False)
    batch, head, first = place
    q_start, queries, k_start, keys = span
    kv_head, _ = divide(head, group)
    rows = first + tl.arange(0, ROWS)
    k_stream = operands.stream(k, batch, kv_head + 1, k_start, keys, STEP, D_QK, TMA)
    v_stream = operands.stream(v, batch, kv_head + 1, k_start, keys, STEP, D_V, TMA)
    q_tile = operands.load(q, place, q_start, queries, ROWS, D_QK)
    dout_tile = operands.load(dout, place, q_start, queries, ROWS, D_V)
    out_tile = operands.load(out, place, q_start, queries, ROWS, D_V)

    at, ours = operands.row_index(place, q_start, sizes) + tl.arange(0, ROWS), rows < room
    lse = tl.load(lse_ptr + at, mask=ours, other=0.0)
    gain = (
        tl.full((ROWS,), 1.0, tl.float32) if PLAIN else tl.load(gain_ptr + at, mask=ours, other=0.0)
    )
    shift = scores.finite(lse) * (scores.LOG2E if PLAIN else 1.0)
    delta = operands.row_dots(dout_tile, out_tile)
    if dlse_ptr is not None:
        # A loss can hardly avoid a NaN gradient for the -inf of an empty row.
        delta -= tl.load(dlse_ptr + at, mask=ours & (lse != scores.HIDDEN), other=0.0)
    saved.store(
        rows_saved, batch * sizes[0] + head, slot, rows, queries, (delta, shift, gain), PLAIN
    )
    if sink is not None:
        scores.store_sink_terms(sink_terms, at, ours, sink, head, (delta, lse, gain))

    total = operands.zeros(ROWS, D_QK)
    start, stop = reach(first, span, band, ROWS, False)
    for col in range(start, stop, STEP):
        i, j = rows[:, None], col + tl.arange(0, STEP)[None, :]
        k_tile = operands.fetch(k_stream, kv_head, col, STEP, D_QK, TMA)
        s = operands.all_dots(q_tile, k_tile)
        dp = operands.all_dots(dout_tile, operands.fetch(v_stream, kv_head, col, STEP, D_V, TMA))
        s = scores.adjusted(s, batch, head, i, j, span, sizes, band, terms, PLAIN, ALIGN)
        if on_edge(first, col, span, band, ROWS, STEP, False):
            s = tl.where(within(j, bounds(i, span, band, False)), s, scores.HIDDEN)
        p = scores.probabilities(
            s, shift[:, None], gain[:, None], terms[0], PLAIN, q[0].dtype.element_ty
        )
        if dropout is not None:
            dp *= tl.where(scores.kept(dropout, batch, head, i, j, span, sizes), dropout[2], 0.0)
        total = operands.add_product(total, p * (dp - delta[:, None]), k_tile)
    operands.store(dq, place, q_start, room, operands.scaled(total, terms[0]), D_QK)


@triton.jit
def attention_dkv_kernel(
    dk: tl.tuple,
    dv: tl.tuple,
    rows_saved: tl.tuple,
    dout: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    terms: tl.tuple,
    dropout: tl.tuple,
    table_ptr: tl.tensor,
    order: tl.tuple,
    sizes: tl.tuple,
    group: tl.tuple,
    share: tl.tuple,
    band: tl.tuple,
    D_QK: tl.constexpr,
    D_V: tl.constexpr,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A tile of keys meets the queries of `share` heads, in one loop so that its loads never pause.

    The scores are transposed, so that they feed the next product straight from registers.
    """
    place, room, span, slot = schedule.locate(table_ptr, order, sizes, ROWS, True)
    batch, part, first = place
    q_start, queries, k_start, keys = span
    first_head = part * share[0]
    kv_head, _ = divide(first_head, group)
    q_stream = operands.stream(q, batch, sizes[0], q_start, queries, STEP, D_QK, TMA)
    dout_stream = operands.stream(dout, batch, sizes[0], q_start, queries, STEP, D_V, TMA)
    if TMA:
        planes = saved.stream(rows_saved, batch, sizes[0], slot, queries, STEP)
    k_tile = operands.load(k, (batch, kv_head, first), k_start, keys, ROWS, D_QK)
    v_tile = operands.load(v, (batch, kv_head, first), k_start, keys, ROWS, D_V)

    k_total, v_total = operands.zeros(ROWS, D_QK), operands.zeros(ROWS, D_V)
    start, stop = reach(first, span, band, ROWS, True)
    steps = tl.cdiv(tl.maximum(stop - start, 0), STEP)
    for turn in range(steps * share[0]):
        # From the last queries back, where all causal tiles begin, so that they share the L2 cache.
        step, member = divide(tl.cast(turn, tl.int32), share)
        head, row = first_head + member, start + (steps - 1 - step) * STEP
        rows = row + tl.arange(0, STEP)
        i, j = rows[None, :], first + tl.arange(0, ROWS)[:, None]
        if TMA:
            delta, shift, gain = saved.fetch(planes, head, row, PLAIN)
        else:
            matrix = batch * sizes[0] + head
            delta, shift, gain = saved.load(rows_saved, matrix, slot, rows, queries, PLAIN)
        q_tile = operands.fetch(q_stream, head, row, STEP, D_QK, TMA)
        dout_tile = operands.fetch(dout_stream, head, row, STEP, D_V, TMA)

        s = operands.all_dots(k_tile, q_tile)
        dp = operands.all_dots(v_tile, dout_tile)
        s = scores.adjusted(s, batch, head, i, j, span, sizes, band, terms, PLAIN, ALIGN)
        if on_edge(first, row, span, band, ROWS, STEP, True):
            s = tl.where(within(i, bounds(j, span, band, True)), s, scores.HIDDEN)
        p = scores.probabilities(
            s, shift[None, :], gain[None, :], terms[0], PLAIN, q[0].dtype.element_ty
        )
        if dropout is None:
            v_total = operands.add_product(v_total, p, dout_tile)
        else:
            keep = scores.kept(dropout, batch, head, i, j, span, sizes)
            v_total = operands.add_product(v_total, tl.where(keep, p, 0.0), dout_tile)
            dp *= tl.where(keep, dropout[2], 0.0)
        k_total = operands.add_product(k_total, p * (dp - delta[None, :]), q_tile)

    if dropout is not None:
        v_total = operands.scaled(v_total, dropout[2])
    operands.store(dk, place, k_start, room, operands.scaled(k_total, terms[0]), D_QK)
    operands.store(dv, place, k_start, room, v_total, D_V)


@triton.jit
def add_parts_kernel(
    out: tl.tuple,
    parts: tl.tuple,
    count: tl.tensor,
    order: tl.tuple,
    sizes: tl.tuple,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds the `count` parts of a key head's gradient."""
    place, room, span, _ = schedule.locate(None, order, sizes, ROWS, True)
    batch, head, first = place
    total = operands.zeros(ROWS, D)
    for part in range(count):
        tile = operands.load(parts, (batch, head * count + part, first), span[2], room, ROWS, D)
        sums: tl.tuple = ()
        for i in tl.static_range(len(tile)):
            sums += (total[i] + tile[i],)
        total = sums
    operands.store(out, place, span[2], room, total, D)
