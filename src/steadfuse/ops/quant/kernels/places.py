"""Where a tile's values and scales are.

A *usage* is a matrix whose blocks run along its rows: x itself, or for the columnwise usage its
transpose. A *matrix* is (pointer, rows, columns, row stride, column stride), and then an index if
its rows are gathered by one. A *padded* row is counted as if each member of a group began a new
chunk.
"""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import divide
from steadfuse.ops.quant import kinds
from steadfuse.ops.quant.kernels.groups import chunk_of

TENSOR, ROW, SQUARE, MX = map(tl.constexpr, (kinds.TENSOR, kinds.ROW, kinds.SQUARE, kinds.MX))
CHUNK = tl.constexpr(kinds.CHUNK)


@triton.jit
def locate(
    tile: tl.tensor, across: tl.tuple, table_ptr: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """(row, padded row, column, rows to read, rows to write, member, its first chunk, its chunks)

    Without groups, only a matrix's own size limits the rows, and the last three are 0.
    """
    down, right = divide(tile, across)
    padded, column = down.to(tl.int64) * ROWS, right.to(tl.int64) * COLS
    if table_ptr is None:
        zero = down * 0
        place = (padded, padded, column, zero + ROWS, zero + ROWS, zero, zero, zero)
    else:
        row, live, room, member, first, chunks, _ = chunk_of(table_ptr, down // (CHUNK // ROWS))
        skip = down % (CHUNK // ROWS) * ROWS
        row = row.to(tl.int64) + skip
        place = (row, padded, column, live - skip, room - skip, member, first, chunks)
    return place


@triton.jit
def _count(wanted: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(wanted, most), 0).to(tl.int32)


@triton.jit
def window(
    matrix: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    most_rows: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    RUN: tl.constexpr = 1,
) -> tl.tuple:
    """(pointers, mask) of the part of `matrix` from (row, column).

    DENSE is the axis whose stride is known to be 1, or None. ALIGN divides the columns and the row
    stride. With a RUN, the rows are dealt out: 8 rows in runs of 4 come as 0 4 1 5 2 6 3 7.
    """
    ptr, n_rows, n_cols, row_stride, col_stride = matrix[:5]
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    if RUN > 1:
        rows = rows % (ROWS // RUN) * RUN + rows // (ROWS // RUN)
    inside = rows < _count(n_rows - row, most_rows)
    rows += row
    if len(matrix) > 5:
        rows = tl.load(matrix[5] + rows, mask=inside, other=0).to(tl.int64)
    inside &= cols < _count(n_cols - column, COLS) // ALIGN * ALIGN
    if DENSE == 0:
        ptr += rows
    else:
        ptr += rows * (row_stride // ALIGN * ALIGN)
    if DENSE == 1:
        ptr += column + cols
    else:
        ptr += (column + cols) * col_stride
    return ptr, inside


@triton.jit
def load_tile(
    matrix: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """With zeros outside. With an ALIGN of 1, the matrix may have any strides."""
    DENSE: tl.constexpr = None if ALIGN == 1 else 1
    pointers, inside = window(matrix, corner[0], corner[1], ROWS, ROWS, COLS, DENSE, ALIGN)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tile(matrix: tl.tuple, corner: tl.tuple, tile: tl.tensor, ALIGN: tl.constexpr) -> None:
    ROWS: tl.constexpr = tile.shape[0]
    pointers, inside = window(matrix, corner[0], corner[1], ROWS, ROWS, tile.shape[1], 1, ALIGN)
    tl.store(pointers, tile, mask=inside)


@triton.jit
def dealt(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """x's rows in the order of a `window` with this RUN. A RUN of x's rows over RUN undoes it."""
    return x.reshape(x.shape[0] // RUN, RUN, x.shape[1]).permute(1, 0, 2).reshape(x.shape)


@triton.jit
def data_window(
    data: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    RUN: tl.constexpr = 1,
) -> tl.tuple:
    """Of a usage's values. ROWS and COLS are the tile's, in that usage."""
    if COLUMNWISE:
        result = window(data, place[2], place[1], ROWS, ROWS, COLS, DENSE, ALIGN)
    else:
        result = window(data, place[0], place[2], place[4], ROWS, COLS, DENSE, ALIGN, RUN)
    return result


@triton.jit
def swizzled_tile(
    row: tl.tensor, block: tl.tensor, size: tl.tuple, first: tl.tensor, chunks: tl.tensor
) -> tl.tensor:
    """Which tile of 128 x 4 scales, in a matrix of `size`, holds (row, block).

    With `chunks` other than 0, the tiles of those chunks from `first` are a matrix of their own.
    """
    across = tl.where(chunks > 0, chunks, size[1] // 4)
    return first.to(tl.int64) * (size[0] // CHUNK - 1) + row // CHUNK * across + block // 4


@triton.jit
def scale_window(
    scales: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    KIND: tl.constexpr,
    SWIZZLED: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tuple:
    """Of the scales of a usage's tile, which has ROWS rows of BLOCKS blocks."""
    row, column = place[2 if COLUMNWISE else 1], place[1 if COLUMNWISE else 2]
    member = place[5].to(tl.int64)
    if KIND == TENSOR:
        result = window(scales, member, member * 0, 1, 1, 1, None, 1)
    elif KIND == ROW:
        result = window(scales, row, member * COLUMNWISE, ROWS, ROWS, 1, DENSE, 1)
    elif KIND == SQUARE:
        result = window(scales, row // WIDTH, column // WIDTH, 1, 1, BLOCKS, DENSE, 1)
    elif SWIZZLED:
        i = row + tl.arange(0, ROWS)[:, None]
        j = column // WIDTH + tl.arange(0, BLOCKS)[None, :]
        size = (scales[1], scales[2])
        tile = swizzled_tile(i, j, size, place[6] * COLUMNWISE, place[7] * COLUMNWISE)
        within = (i & 31) * 16 + (i >> 5 & 3) * 4 + (j & 3)
        result = (scales[0] + (tile * 512 + within), (i < size[0]) & (j < size[1] // 4 * 4))
    else:
        result = window(scales, row, column // WIDTH, ROWS, ROWS, BLOCKS, DENSE, 1)
    return result
