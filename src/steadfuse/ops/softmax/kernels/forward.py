"""y = exp(z - peak) / (sum(exp(z - peak)) + exp(sink - peak)), z = scale * x where visible."""

import triton
import triton.language as tl

from steadfuse.ops.softmax.kernels import rows


@triton.jit
def _scores(
    x: tl.tensor, x_step: tl.tensor, mask: tl.tensor, mask_step: tl.tensor, piece: tl.tuple, scale: tl.tensor, EVICT: tl.constexpr
) -> tl.tensor:
    values = rows.load(x, x_step, piece, EVICT)
    visible = piece[2]
    if mask is not None:
        visible &= rows.load(mask, mask_step, piece, "") == 0
    return tl.where(visible, values.to(tl.float32) * scale, -float("inf"))


@triton.jit
def _exp(z: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(z - peak), and 0 where nothing is visible.

    The subtraction comes first: folding log2(e) into the scale would round large scores.
    """
    return tl.exp2((z - tl.where(peak == -float("inf"), 0.0, peak)) * 1.4426950408889634)


@triton.jit
def _normaliser(
    peak: tl.tensor, total: tl.tensor, sink_ptr: tl.tensor, sink_prob_ptr: tl.tensor, heads: tl.tuple, row: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """What exp(z - peak) is multiplied by. `heads` is (rows per head, count, the sink's stride)."""
    if sink_ptr is None:
        factor = tl.div_rn(1.0, tl.where(total == 0, 1.0, total))
    else:
        sink = tl.load(sink_ptr + (row // heads[0] % heads[1]).to(tl.int64) * heads[2])
        top = tl.maximum(peak, sink.to(tl.float32))
        rescale, weight = _exp(peak, top), _exp(sink.to(tl.float32), top)
        total = total * rescale + weight
        inverse = tl.div_rn(1.0, tl.where(total == 0, 1.0, total))
        # Kept in fp32: 1 - sum(y) of a 16-bit y is mostly rounding error in a long row.
        tl.store(sink_prob_ptr + row, weight * inverse, mask=wanted)
        factor = rescale * inverse
    return factor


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
    scale: tl.tensor,
    X_ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    AHEAD: tl.constexpr,
    EV: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(n_rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    rows.prefetch(x_ptr, tl.program_id(0), n_rows, n_cols, triangle, sharing, AHEAD, 16 // VEC)
    row = rows.row_at(index, sharing)
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    pieces = rows.held_pieces(span, CHUNK, CHUNKS, VEC, RAGGED, triangle is not None)
    x = rows.source(x_ptr, x_step, x_dims, row, span, X_ALIGN)
    mask = mask_ptr
    if mask_ptr is not None:
        mask = rows.source(mask_ptr, mask_step, mask_dims, row, span, MASK_ALIGN)

    z: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        z += (_scores(x, x_step, mask, mask_step, pieces[i], scale, EV),)
    peaks = z[0]
    for i in tl.static_range(1, CHUNKS):
        peaks = tl.maximum(peaks, z[i])
    peak = tl.max(peaks, 1, keep_dims=True)
    if RAGGED:
        peak = tl.maximum(peak, tl.max(z[CHUNKS], 1, keep_dims=True))

    weights: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        weights += (_exp(z[i], peak),)
    total = rows.held_sum(weights, CHUNKS)
    factor = _normaliser(peak, total, sink_ptr, sink_prob_ptr, heads, row, row < n_rows)

    y = rows.target(out_ptr, row, n_cols, span, VEC)
    for i in tl.static_range(len(pieces)):
        rows.store(y, pieces[i], weights[i] * factor)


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
    EV: tl.constexpr,
) -> None:
    """Reads a segment of a row twice. A row of several takes two launches, REDUCE then APPLY."""
    CAUSAL: tl.constexpr = triangle is not None
    index, segment, first, last = rows.segment_of(n_rows, segments)
    row = rows.row_at(index, sharing)
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    first, last = first.to(n_cols.dtype), last.to(n_cols.dtype)
    x = rows.source(x_ptr, x_step, x_dims, row, span, X_ALIGN)
    mask = mask_ptr
    if mask_ptr is not None:
        mask = rows.source(mask_ptr, mask_step, mask_dims, row, span, MASK_ALIGN)
    if RAGGED:
        edges = rows.edge_piece(span, segment == 0, VEC)
        edge_z = _scores(x, x_step, mask, mask_step, edges, scale, "")

    if REDUCE:
        peaks = tl.full((CHUNK // VEC,), -float("inf"), tl.float32)
        totals = tl.zeros((CHUNK // VEC,), tl.float32)
        step = first
        while step < tl.minimum(last, tl.cdiv(span[3], CHUNK)):
            piece = rows.streamed_piece(step, span, CHUNK, VEC, CAUSAL)
            z = _scores(x, x_step, mask, mask_step, piece, scale, EV)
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
        factor = _normaliser(peak, total, sink_ptr, sink_prob_ptr, heads, row, segment == 0)
        y = rows.target(out_ptr, row, n_cols, span, VEC)
        if RAGGED:
            rows.store(y, edges, _exp(edge_z, peak) * factor)
        while last > first:  # Backwards: what was read last is the most likely to be cached.
            last -= 1
            piece = rows.streamed_piece(last, span, CHUNK, VEC, CAUSAL)
            z = _scores(x, x_step, mask, mask_step, piece, scale, "evict_first")
            rows.store(y, piece, _exp(z, peak) * factor)
    else:
        tl.store(partial_ptr + 2 * tl.program_id(0), peak)
        tl.store(partial_ptr + 2 * tl.program_id(0) + 1, total)
