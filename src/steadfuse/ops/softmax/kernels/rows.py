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

from steadfuse.ops.layout.kernels import divide, prefetch_bytes


@triton.jit
def row_at(index: tl.tensor, sharing: tl.tuple) -> tl.tensor:
    """Orders rows so that those which share a mask row run together, and find it in the cache.

    `sharing` is (heads, rows per head). For (2, 3) the order is 0 3 1 4 2 5, then 6 9 7 ...
    """
    row = index
    if sharing is not None:
        rest, head = divide(index, sharing[0])
        batch, query = divide(rest, sharing[1])
        row = (batch * sharing[0][0] + head) * sharing[1][0] + query
    return row


@triton.jit
def locate(
    row: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    triangle: tl.tuple,
    VEC: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """The row's *span*: (head, body, end, end of the visible part). Empty past the last row.

    `triangle` is (rows per matrix, how many columns its first row sees).
    """
    end = tl.where(row < n_rows, n_cols, 0)
    visible = end
    if triangle is not None:
        visible = tl.minimum((divide(row, triangle[0])[1] + triangle[1]).to(end.dtype), end)
    head = tl.zeros_like(end)
    if RAGGED:
        head = (-(row % VEC * (n_cols % VEC)) & (VEC - 1)).to(end.dtype)
    return head, (end - head) // VEC * VEC, end - head, visible - head


@triton.jit
def body_piece(
    cols: tl.tensor, span: tl.tuple, VEC: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tuple:
    stored = cols < span[1]
    loaded, visible = stored, stored
    if CAUSAL:
        end = tl.minimum(span[3], span[1])
        # Whole vectors are loaded: a mask that ends inside one would split every load.
        loaded, visible = cols < (end + (VEC - 1)) // VEC * VEC, cols < end
    return cols, loaded, visible, stored


@triton.jit
def edge_piece(
    span: tl.tuple, wanted: tl.tensor, LANES: tl.constexpr, VEC: tl.constexpr
) -> tl.tuple:
    """The first 2 * VEC lanes hold the edges, and any others nothing."""
    tl.static_assert(LANES >= 2 * VEC)
    lanes = tl.arange(0, LANES)[None, :] - VEC
    cols = lanes + tl.where(lanes < 0, 0, span[1])
    stored = (cols >= -span[0]) & (cols < span[2]) & wanted
    visible = stored & (cols < span[3])
    return cols, visible, visible, stored


@triton.jit
def streamed_piece(
    step: tl.tensor, span: tl.tuple, CHUNK: tl.constexpr, VEC: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tuple:
    """One chunk as [vectors, VEC], so that a reduction over axis 1 stays within a thread."""
    vectors = step * (CHUNK // VEC) + tl.arange(0, CHUNK // VEC)
    return body_piece(vectors[:, None] * VEC + tl.arange(0, VEC)[None, :], span, VEC, CAUSAL)


@triton.jit
def segment_of(n_rows: tl.tensor, segments: tl.tuple) -> tl.tuple:
    """This program's (row index, segment). `segments` is (count, steps in each)."""
    program = tl.program_id(0).to(n_rows.dtype)
    return program // segments[0], program % segments[0]


@triton.jit
def steps_of(
    segment: tl.tensor, segments: tl.tuple, span: tl.tuple, CHUNK: tl.constexpr
) -> tl.tuple:
    """A segment's (first step, end of the steps with something visible, end step)."""
    first = segment.to(span[3].dtype) * segments[1]
    last = first + segments[1]
    return first, tl.maximum(first, tl.minimum(last, tl.cdiv(span[3], CHUNK))), last


@triton.jit
def source(
    ptr: tl.tensor,
    step: tl.tensor,
    dims: tl.tuple,
    row: tl.tensor,
    span: tl.tuple,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Where an input's row body starts, in elements a multiple of ALIGN.

    `dims` is (stride, size, stride, size, ..., stride), from the innermost leading dimension out.
    `step` is the stride between columns, or None for 1.
    """
    offset = span[0].to(tl.int64)
    if step is not None:
        offset *= step
    for i in tl.static_range(len(dims) // 2):
        row, position = divide(row, dims[2 * i + 1])
        offset += position.to(tl.int64) * dims[2 * i]
    offset += row.to(tl.int64) * dims[len(dims) - 1]
    return ptr + offset // ALIGN * ALIGN


@triton.jit
def target(
    ptr: tl.tensor, row: tl.tensor, n_cols: tl.tensor, span: tl.tuple, VEC: tl.constexpr
) -> tl.tensor:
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
def zero_steps(
    out: tl.tensor,
    span: tl.tuple,
    step: tl.tensor,
    end: tl.tensor,
    CHUNK: tl.constexpr,
    VEC: tl.constexpr,
) -> None:
    while step < end:
        piece = streamed_piece(step, span, CHUNK, VEC, False)
        tl.store(out + piece[0], 0.0, mask=piece[3])
        step += 1


@triton.jit
def prefetch(
    ptr: tl.tensor, row: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor, triangle: tl.tuple
) -> None:
    """Asks for the visible part of a contiguous tensor's row to be brought into L2. From sm90."""
    itemsize: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth // 8
    address = (ptr + row.to(tl.int64) * n_cols).to(tl.int64) & -16
    size = (locate(row, n_rows, n_cols, triangle, 1, False)[3] * itemsize) & -16
    prefetch_bytes(address, size)
