"""Division by a planned constant, a prefetch, a transposing copy, and a padding one."""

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
def prefetch_bytes(address: tl.tensor, size: tl.tensor) -> None:
    """Into L2, if `size` is positive. Both are multiples of 16. Only where `can_prefetch`."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred first;
        mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0;
        setp.gt.and.s32 first, $2, 0, first;
        @first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [address, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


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


@triton.jit
def _copy_rows(
    job: tl.tuple, tile: tl.tensor, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    out_ptr, x_ptr = job[2], job[3]
    n_rows, inner, middle, tiles_across = job[4]
    x_width, out_width = job[5][0] * ALIGN, job[5][1] * ALIGN
    down, across = divide(tile, tiles_across)
    rows = down.to(n_rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = across.to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]
    rest, third = divide(rows, inner)
    first, second = divide(rest, middle)
    start = first.to(tl.int64) * job[6][0] + second.to(tl.int64) * job[6][1]
    x_ptr += (start + third.to(tl.int64) * job[6][2]) * ALIGN
    if len(job) == 7:
        x_ptr += cols
    else:
        x_ptr += cols * job[7]
    values = tl.load(x_ptr, mask=(rows < n_rows) & (cols < x_width), other=0)
    out_ptr += rows.to(tl.int64) * out_width + cols
    tl.store(out_ptr, values, mask=(rows < n_rows) & (cols < out_width))


@triton.jit
def copy_rows_kernel(
    jobs: tl.tuple, ALIGN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    """Copies several tensors to contiguous ones whose rows may be longer, and end in zeros.

    A job is (first program, last program + 1, out, x, counts, widths, x's row strides), and
    then x's step along a row unless that is 1. Widths and row strides come in units of ALIGN.
    """
    program = tl.program_id(0)
    for i in tl.static_range(len(jobs)):
        if (program >= jobs[i][0]) & (program < jobs[i][1]):
            _copy_rows(jobs[i], program - jobs[i][0], ALIGN, ROWS, COLS)
