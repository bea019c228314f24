"""dx = scale * y * (dy - dot) and dsink = -sum(sink_prob * dot), where dot = sum(dy * y)."""

import triton
import triton.language as tl

from steadfuse.ops.softmax.kernels import held, rows


@triton.jit
def _widen(values: tl.tensor, piece: tl.tuple, CUT: tl.constexpr) -> tl.tensor:
    """CUT: the triangle may end inside a vector, and what lies beyond it may be anything."""
    values = values.to(tl.float32)
    if CUT:
        values = tl.where(tl.reshape(piece[2], values.shape), values, 0.0)
    return values


@triton.jit
def _visible(
    start: tl.tensor, step: tl.tensor, piece: tl.tuple, CUT: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    return _widen(rows.load(start, step, piece, EVICT), piece, CUT)


@triton.jit
def _gradient(dy: tl.tensor, y: tl.tensor, dot: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (dy - dot) * y * scale


@triton.jit
def _held_gradient(
    dx: tl.tensor,
    dy: tl.tuple,
    y: tl.tuple,
    pieces: tl.tuple,
    scale: tl.tensor,
    USED: tl.constexpr,
    FULL: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Stores dx and returns dot. The triangle does not cut the first FULL chunks."""
    products: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        if i < USED or i == CHUNKS:
            products += (_widen(dy[i], pieces[i], i >= FULL) * _widen(y[i], pieces[i], i >= FULL),)
    dot = held.row_sum(products, USED)
    for i in tl.static_range(len(pieces)):
        if i < USED or i == CHUNKS:
            wide_dy = _widen(dy[i], pieces[i], i >= FULL)
            wide_y = _widen(y[i], pieces[i], i >= FULL)
            held.store(dx, pieces[i], _gradient(wide_dy, wide_y, dot, scale))
    return dot


@triton.jit
def held_bwd_kernel(
    out_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dot_ptr: tl.tensor,
    dy_step: tl.tensor,
    dy_dims: tl.tuple,
    y_step: tl.tensor,
    y_dims: tl.tuple,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    triangle: tl.tuple,
    ahead: tl.tensor,
    scale: tl.tensor,
    DY_ALIGN: tl.constexpr,
    Y_ALIGN: tl.constexpr,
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
    row = index + tl.arange(0, ROWS)[:, None]
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    pieces = held.pieces_of(span, CHUNK, CHUNKS, VEC, RAGGED, CAUSAL)
    dy = held.load(rows.source(dy_ptr, dy_step, dy_dims, row, span, DY_ALIGN), dy_step, pieces, VEC)
    y = held.load(rows.source(y_ptr, y_step, y_dims, row, span, Y_ALIGN), y_step, pieces, VEC)
    if ahead is not None:
        rows.prefetch(dy_ptr, index + ahead, n_rows, n_cols, triangle)
        rows.prefetch(y_ptr, index + ahead, n_rows, n_cols, triangle)

    dx = rows.target(out_ptr, row, n_cols, span, VEC)
    used = held.chunks_in_use(dx, pieces, span, n_cols, CHUNK, CHUNKS, VEC, CAUSAL and ROWS == 1)
    for k in tl.static_range(FEWEST, CHUNKS + 1):
        if used == k:
            dot = _held_gradient(
                dx, dy, y, pieces, scale, k, (k - 1 if ROWS == 1 else 0) if CAUSAL else k, CHUNKS
            )
            if dot_ptr is not None:
                tl.store(dot_ptr + row, tl.reshape(dot, row.shape), mask=row < n_rows)
            return


@triton.jit
def streamed_bwd_kernel(
    out_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dot_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    dy_step: tl.tensor,
    dy_dims: tl.tuple,
    y_step: tl.tensor,
    y_dims: tl.tuple,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    triangle: tl.tuple,
    segments: tl.tuple,
    scale: tl.tensor,
    DY_ALIGN: tl.constexpr,
    Y_ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
    CHUNK: tl.constexpr,
    MAX_SEGMENTS: tl.constexpr,
    REDUCE: tl.constexpr,
    APPLY: tl.constexpr,
) -> None:
    """Reads a segment of a row twice. A row of several takes two launches, REDUCE then APPLY."""
    CAUSAL: tl.constexpr = triangle is not None
    row, segment = rows.segment_of(n_rows, segments)
    span = rows.locate(row, n_rows, n_cols, triangle, VEC, RAGGED)
    first, shown, last = rows.steps_of(segment, segments, span, CHUNK)
    dy_start = rows.source(dy_ptr, dy_step, dy_dims, row, span, DY_ALIGN)
    y_start = rows.source(y_ptr, y_step, y_dims, row, span, Y_ALIGN)
    if RAGGED:
        edges = rows.edge_piece(span, segment == 0, 2 * VEC, VEC)
        edge_dy = _visible(dy_start, dy_step, edges, False, "")
        edge_y = _visible(y_start, y_step, edges, False, "")

    if REDUCE:
        dots = tl.zeros((CHUNK // VEC,), tl.float32)
        step = first
        while step < shown:
            piece = rows.streamed_piece(step, span, CHUNK, VEC, CAUSAL)
            dy = _visible(dy_start, dy_step, piece, CAUSAL, "evict_last")
            dots += tl.sum(dy * _visible(y_start, y_step, piece, CAUSAL, "evict_last"), 1)
            step += 1
        dot = tl.sum(dots)
        if RAGGED:
            dot += tl.sum(edge_dy * edge_y)
    else:
        others = tl.arange(0, MAX_SEGMENTS)
        partials = partial_ptr + row * segments[0] + others
        dot = tl.sum(tl.load(partials, mask=others < segments[0], other=0))

    if APPLY:
        if dot_ptr is not None:
            tl.store(dot_ptr + row, dot, mask=segment == 0)
        dx = rows.target(out_ptr, row, n_cols, span, VEC)
        if RAGGED:
            rows.store(dx, edges, _gradient(edge_dy, edge_y, dot, scale))
        step = shown
        while step > first:  # Backwards: what was read last is the most likely to be cached.
            step -= 1
            piece = rows.streamed_piece(step, span, CHUNK, VEC, CAUSAL)
            dy = _visible(dy_start, dy_step, piece, CAUSAL, "evict_first")
            y = _visible(y_start, y_step, piece, CAUSAL, "evict_first")
            rows.store(dx, piece, _gradient(dy, y, dot, scale))
        if CAUSAL:
            rows.zero_steps(dx, span, shown, last, CHUNK, VEC)
    else:
        tl.store(partial_ptr + tl.program_id(0), dot)


@triton.jit
def sink_grad_kernel(
    dsink_ptr: tl.tensor,
    dot_ptr: tl.tensor,
    sink_prob_ptr: tl.tensor,
    prob_strides: tl.tuple,
    count: tl.tensor,
    n_queries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds a head's `count` rows in a fixed order, so the sum is deterministic."""
    head = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    start = count * 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        batch, query = (index // n_queries).to(tl.int64), (index % n_queries).to(tl.int64)
        row = (batch * tl.num_programs(0) + head) * n_queries + query
        at = batch * prob_strides[0] + head * prob_strides[1] + query * prob_strides[2]
        prob = tl.load(sink_prob_ptr + at, mask=index < count, other=0)
        total -= prob * tl.load(dot_ptr + row, mask=index < count, other=0)
        start += BLOCK
    tl.store(dsink_ptr + head, tl.sum(total).to(dsink_ptr.dtype.element_ty))
