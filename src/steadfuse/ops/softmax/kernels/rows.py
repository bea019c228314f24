"""Addressing that the softmax kernels share: rows of any length, moved 16 bytes at a time.

The output is contiguous, so where the length is not a multiple of the vector (RAGGED), rows start
between vectors. A row is then cut into an aligned *body* and two *edges*. For VEC = 4, length 10:

    row 0   | 0 1 2 3 | 4 5 6 7 | 8 9            head 0, body 8
    row 1     0 1 | 2 3 4 5 | 6 7 8 9 |          head 2, body 8

Columns are counted from the start of the body. A *piece* is a tile of the body, or both edges:
(columns, which to load, which are visible, which to store).
"""

import triton
import triton.language as tl


@triton.jit
def row_at(index: tl.tensor, sharing: tl.tuple) -> tl.tensor:
    """Orders rows so that those which share a mask row run together, and find it in the cache.

    `sharing` is (heads, rows per head). For (2, 3) the order is 0 3 1 4 2 5, then 6 9 7 ...
    """
    row = index
    if sharing is not None:
        within = index % (sharing[0] * sharing[1])
        row = index - within + within % sharing[0] * sharing[1] + within // sharing[0]
    return row


@triton.jit
def locate(
    row: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor, triangle: tl.tuple, VEC: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    """The row's *span*: (head, body, end, end of the visible part). Empty past the last row.

    `triangle` is (rows per matrix, how many columns its first row sees).
    """
    end = tl.where(row < n_rows, n_cols, 0)
    visible = end
    if triangle is not None:
        visible = tl.minimum((row % triangle[0] + triangle[1]).to(end.dtype), end)
    head = tl.zeros_like(end)
    if RAGGED:
        head = (-(row % VEC * (n_cols % VEC)) & (VEC - 1)).to(end.dtype)
    return head, (end - head) // VEC * VEC, end - head, visible - head


@triton.jit
def body_piece(cols: tl.tensor, span: tl.tuple, VEC: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tuple:
    stored = cols < span[1]
    loaded, visible = stored, stored
    if CAUSAL:
        end = tl.minimum(span[3], span[1])
        # Whole vectors are loaded: a mask that ends inside one would split every load.
        loaded, visible = cols < (end + (VEC - 1)) // VEC * VEC, cols < end
    return cols, loaded, visible, stored


@triton.jit
def edge_piece(span: tl.tuple, wanted: tl.tensor, VEC: tl.constexpr) -> tl.tuple:
    lanes = tl.arange(0, 2 * VEC)[None, :] - VEC
    cols = tl.where(lanes < 0, lanes, span[1] + lanes)
    stored = (cols >= -span[0]) & (cols < span[2]) & wanted
    visible = stored & (cols < span[3])
    return cols, visible, visible, stored


@triton.jit
def held_pieces(
    span: tl.tuple,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """A whole row. Several chunks, since one tile's width would have to be a power of two."""
    pieces: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        pieces += (body_piece(i * CHUNK + tl.arange(0, CHUNK)[None, :], span, VEC, CAUSAL),)
    if RAGGED:
        pieces += (edge_piece(span, True, VEC),)
    return pieces


@triton.jit
def streamed_piece(
    step: tl.tensor, span: tl.tuple, CHUNK: tl.constexpr, VEC: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tuple:
    """One chunk as [vectors, VEC], so that a reduction over axis 1 stays within a thread."""
    vectors = step * (CHUNK // VEC) + tl.arange(0, CHUNK // VEC)
    return body_piece(vectors[:, None] * VEC + tl.arange(0, VEC)[None, :], span, VEC, CAUSAL)


@triton.jit
def segment_of(n_rows: tl.tensor, segments: tl.tuple) -> tl.tuple:
    """(row index, segment, first step, end step). `segments` is (count, steps in each)."""
    program = tl.program_id(0).to(n_rows.dtype)
    segment = program % segments[0]
    return program // segments[0], segment, segment * segments[1], (segment + 1) * segments[1]


@triton.jit
def source(ptr: tl.tensor, step: tl.tensor, dims: tl.tuple, row: tl.tensor, span: tl.tuple, ALIGN: tl.constexpr) -> tl.tensor:
    """Where an input's row body starts, in elements a multiple of ALIGN.

    `dims` is (stride, size, stride, size, ..., stride), from the innermost leading dimension out.
    `step` is the stride between columns, or None for 1.
    """
    offset = span[0].to(tl.int64)
    if step is not None:
        offset *= step
    for i in tl.static_range(len(dims) // 2):
        offset += (row % dims[2 * i + 1]).to(tl.int64) * dims[2 * i]
        row = row // dims[2 * i + 1]
    offset += row.to(tl.int64) * dims[len(dims) - 1]
    return ptr + offset // ALIGN * ALIGN


@triton.jit
def target(ptr: tl.tensor, row: tl.tensor, n_cols: tl.tensor, span: tl.tuple, VEC: tl.constexpr) -> tl.tensor:
    return source(ptr, None, (n_cols,), row, span, VEC)


@triton.jit
def load(start: tl.tensor, step: tl.tensor, piece: tl.tuple, EVICT: tl.constexpr) -> tl.tensor:
    cols = piece[0]
    if step is not None:
        cols = cols.to(tl.int64) * step
    return tl.load(start + cols, mask=piece[1], other=0, eviction_policy=EVICT)


@triton.jit
def store(start: tl.tensor, piece: tl.tuple, values: tl.tensor) -> None:
    tl.store(start + piece[0], values.to(start.dtype.element_ty), mask=piece[3])


@triton.jit
def held_sum(tiles: tl.tuple, CHUNKS: tl.constexpr) -> tl.tensor:
    """The sum over a held row's pieces, with one exchange between threads for the whole body."""
    body = tiles[0]
    for i in tl.static_range(1, CHUNKS):
        body += tiles[i]
    total = tl.sum(body, 1, keep_dims=True)
    if len(tiles) > CHUNKS:
        total += tl.sum(tiles[CHUNKS], 1, keep_dims=True)
    return total


@triton.jit
def prefetch(ptr, row, n_rows, n_cols, triangle, sharing, AHEAD: tl.constexpr, BYTES: tl.constexpr):
    if AHEAD > 0:
        row = row_at(row + AHEAD, sharing)
        span = locate(row, n_rows, n_cols, triangle, 1, False)
        address = (ptr + row.to(tl.int64) * n_cols).to(tl.int64) & -16
        size = (span[3] * BYTES) & -16
        tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;}",
            "=r,l,r", [address, size], tl.int32, is_pure=False, pack=1)
