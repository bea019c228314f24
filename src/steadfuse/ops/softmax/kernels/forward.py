"""y = exp(z - peak) / (sum(exp(z - peak)) + exp(sink - peak)), z = scale * x where visible."""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import divide
from steadfuse.ops.softmax.kernels import held, rows


@triton.jit
def _scores(x: tl.tensor, visible: tl.tensor, hidden: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`visible` is from the row's bounds and `hidden` from the mask. Either may be None."""
    z = x.to(tl.float32) * scale
    if visible is not None:
        z = tl.where(visible, z, -float("inf"))
    if hidden is not None:
        z = tl.where(hidden == 0, z, -float("inf"))
    return z


@triton.jit
def _load_scores(
    x: tl.tensor,
    x_step: tl.tensor,
    mask: tl.tensor,
    mask_step: tl.tensor,
    piece: tl.tuple,
    scale: tl.tensor,
    EVICT: tl.constexpr,
) -> tl.tensor:
    values, hidden = rows.load(x, x_step, piece, EVICT), mask
    if mask is not None:
        hidden = rows.load(mask, mask_step, piece, "")
    return _scores(values, piece[2], hidden, scale)


@triton.jit
def _exp(z: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(z - peak), and 0 where nothing is visible.

    The subtraction comes first: folding log2(e) into the scale would round large scores.
    """
    return tl.exp2((z - tl.where(peak == -float("inf"), 0.0, peak)) * 1.4426950408889634)


@triton.jit
def _load_sink(sink_ptr: tl.tensor, heads: tl.tuple, row: tl.tensor) -> tl.tensor:
    """`heads` is (rows per head, count, the sink's stride)."""
    head = divide(divide(row, heads[0])[0], heads[1])[1]
    return tl.load(sink_ptr + head.to(tl.int64) * heads[2]).to(tl.float32)


@triton.jit
def _normaliser(
    peak: tl.tensor,
    total: tl.tensor,
    sink: tl.tensor,
    sink_prob_ptr: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """What exp(z - peak) is multiplied by. The peak covers the sink, and the total does not."""
    if sink is not None:
        weight = _exp(sink, peak)
        total += weight
    factor = tl.div_rn(1.0, tl.where(total == 0, 1.0, total))
    if sink is not None:
        # Kept in fp32: 1 - sum(y) of a 16-bit y is mostly rounding error in a long row.
        tl.store(sink_prob_ptr + row, weight * factor, mask=wanted)
    return factor


@triton.jit
def _held_weights(
    x: tl.tuple,
    mask: tl.tuple,
    sink: tl.tensor,
    pieces: tl.tuple,
    scale: tl.tensor,
    USED: tl.constexpr,
    FULL: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tuple:
    """(exp(z - peak) for each piece in use, peak). The first FULL chunks are within bounds."""
    z: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        if i < USED or i == CHUNKS:
            visible = None if i < FULL else tl.reshape(pieces[i][2], x[i].shape)
            z += (_scores(x[i], visible, None if mask is None else mask[i], scale),)
    peaks = z[0]
    for i in tl.static_range(1, USED):
        peaks = tl.maximum(peaks, z[i])
    peaks = tl.max(peaks, 2, keep_dims=True)
    if len(z) > USED:
        peaks = tl.maximum(peaks, z[USED])
    peak = tl.max(peaks, 1, keep_dims=True)
    if sink is not None:
        peak = tl.maximum(peak, sink)
    weights: tl.tuple = ()
    for i in tl.static_range(len(z)):
        weights += (_exp(z[i], peak),)
    return weights, peak


@triton.jit
def held_fwd_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    sink_prob_ptr: tl.tensor,
    x_step: tl.tensor,
    x_dims: tl.tuple,
    mask_step: tl.tensor,
    mask_dims: tl.tuple,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    triangle: tl.tuple,
    sharing: tl.tuple,
    heads: tl.tuple,
    ahead: tl.tensor,
    scale: tl.tensor,
    X_ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    FEWEST: tl.constexpr,
) -> None:
    """The arithmetic is compiled once for each count of chunks in use, from FEWEST to CHUNKS."""
    CAUSAL: tl.constexpr = triangle is not None
    index = tl.program_id(0).to(n_rows.dtype) * ROWS
    row = rows.row_at(index + tl.arange(0, ROWS)[:, None], sharing)
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    pieces = held.pieces_of(span, CHUNK, CHUNKS, VEC, RAGGED, CAUSAL)
    x = held.load(rows.source(x_ptr, x_step, x_dims, row, span, X_ALIGN), x_step, pieces, VEC)
    mask = mask_ptr
    if mask_ptr is not None:
        start = rows.source(mask_ptr, mask_step, mask_dims, row, span, MASK_ALIGN)
        if mask_step is None and MASK_ALIGN < VEC:
            mask = held.load_shifted(start, pieces, span, CHUNKS, VEC)
        else:
            mask = held.load(start, mask_step, pieces, VEC)
    own = row[:, :, None]
    sink = None if sink_ptr is None else _load_sink(sink_ptr, heads, own)
    if ahead is not None:
        rows.prefetch(x_ptr, rows.row_at(index + ahead, sharing), n_rows, n_cols, triangle)

    y = rows.target(out_ptr, row, n_cols, span, VEC)
    used = held.chunks_in_use(y, pieces, span, n_cols, CHUNK, CHUNKS, VEC, CAUSAL and ROWS == 1)
    for k in tl.static_range(FEWEST, CHUNKS + 1):
        if used == k:
            weights, peak = _held_weights(
                x, mask, sink, pieces, scale, k, 0 if CAUSAL and ROWS > 1 else k - 1, CHUNKS
            )
            total = held.row_sum(weights, k)
            factor = _normaliser(peak, total, sink, sink_prob_ptr, own, own < n_rows)
            for i in tl.static_range(len(weights)):
                held.store(y, pieces[i if i < k else CHUNKS], weights[i] * factor)
            return


@triton.jit
def _merge(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    peak = tl.max(peaks)
    return peak, tl.sum(totals * _exp(peaks, peak))


@triton.jit
def streamed_fwd_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    sink_prob_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    x_step: tl.tensor,
    x_dims: tl.tuple,
    mask_step: tl.tensor,
    mask_dims: tl.tuple,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    triangle: tl.tuple,
    sharing: tl.tuple,
    heads: tl.tuple,
    segments: tl.tuple,
    scale: tl.tensor,
    X_ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
    CHUNK: tl.constexpr,
    MAX_SEGMENTS: tl.constexpr,
    REDUCE: tl.constexpr,
    APPLY: tl.constexpr,
) -> None:
    """Reads a segment of a row twice. A row of several takes two launches, REDUCE then APPLY."""
    CAUSAL: tl.constexpr = triangle is not None
    index, segment = rows.segment_of(n_rows, segments)
    row = rows.row_at(index, sharing)
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    first, shown, last = rows.steps_of(segment, segments, span, CHUNK)
    x = rows.source(x_ptr, x_step, x_dims, row, span, X_ALIGN)
    mask = mask_ptr
    if mask_ptr is not None:
        mask = rows.source(mask_ptr, mask_step, mask_dims, row, span, MASK_ALIGN)
    if RAGGED:
        edges = rows.edge_piece(span, segment == 0, 2 * VEC, VEC)
        edge_z = _load_scores(x, x_step, mask, mask_step, edges, scale, "")

    if REDUCE:
        peaks = tl.full((CHUNK // VEC,), -float("inf"), tl.float32)
        totals = tl.zeros((CHUNK // VEC,), tl.float32)
        step = first
        while step < shown:
            piece = rows.streamed_piece(step, span, CHUNK, VEC, CAUSAL)
            z = _load_scores(x, x_step, mask, mask_step, piece, scale, "evict_last")
            higher = tl.maximum(peaks, tl.max(z, 1))
            totals = totals * _exp(peaks, higher) + tl.sum(_exp(z, higher[:, None]), 1)
            peaks = higher
            step += 1
        peak, total = _merge(peaks, totals)
        if RAGGED:
            top = tl.maximum(peak, tl.max(edge_z))
            peak, total = top, total * _exp(peak, top) + tl.sum(_exp(edge_z, top))
    else:
        others = tl.arange(0, MAX_SEGMENTS)
        partials, present = partial_ptr + 2 * (index * segments[0] + others), others < segments[0]
        peaks = tl.load(partials, mask=present, other=-float("inf"))
        peak, total = _merge(peaks, tl.load(partials + 1, mask=present, other=0))

    if APPLY:
        sink = None if sink_ptr is None else _load_sink(sink_ptr, heads, row)
        if sink is not None:
            top = tl.maximum(peak, sink)
            peak, total = top, total * _exp(peak, top)
        factor = _normaliser(peak, total, sink, sink_prob_ptr, row, segment == 0)
        y = rows.target(out_ptr, row, n_cols, span, VEC)
        if RAGGED:
            rows.store(y, edges, _exp(edge_z, peak) * factor)
        step = shown
        while step > first:  # Backwards: what was read last is the most likely to be cached.
            step -= 1
            piece = rows.streamed_piece(step, span, CHUNK, VEC, CAUSAL)
            z = _load_scores(x, x_step, mask, mask_step, piece, scale, "evict_first")
            rows.store(y, piece, _exp(z, peak) * factor)
        if CAUSAL:
            rows.zero_steps(y, span, shown, last, CHUNK, VEC)
    else:
        tl.store(partial_ptr + 2 * tl.program_id(0), peak)
        tl.store(partial_ptr + 2 * tl.program_id(0) + 1, total)
