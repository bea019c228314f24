"""Division by a planned constant, and a transposing copy."""

import triton
import triton.language as tl


@triton.jit
def divide(n: tl.tensor, by: tl.tuple) -> tl.tuple:
    """(quotient, remainder). `by` comes from `planning.divisor`.

    A GPU has no integer division, and emulates one in about 25 instructions. This takes three.
    """
    if n.dtype == tl.int64:
        quotient = n // by[0]
    else:
        product = n.to(tl.int64) * by[1]
        quotient = (product >> by[2]).to(tl.int32)
    return quotient, n - quotient * by[0]


@triton.jit
def transpose_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    tiles: tl.tuple,
    dims: tl.tuple,
    x_step: tl.tensor,
    out_step: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copies a tile whose rows are adjacent in x, and whose columns are adjacent in out.

    `tiles` counts them along the rows and the columns. `dims` has (size, x's stride, out's stride)
    for each other dimension. The steps, strides and sizes of a tile's axes divide by ALIGN.
    """
    rest, row = divide(tl.program_id(0), tiles[0])
    rest, col = divide(rest, tiles[1])
    if dims is not None:
        for i in tl.static_range(len(dims)):
            rest, position = divide(rest, dims[i][0])
            x_ptr += position.to(tl.int64) * dims[i][1] // ALIGN * ALIGN
            out_ptr += position.to(tl.int64) * dims[i][2] // ALIGN * ALIGN
    rows = row.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = col.to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < n_rows // ALIGN * ALIGN) & (cols < n_cols // ALIGN * ALIGN)
    tile = tl.load(x_ptr + rows + cols * (x_step // ALIGN * ALIGN), mask=inside)
    tl.store(out_ptr + cols + rows * (out_step // ALIGN * ALIGN), tile, mask=inside)
