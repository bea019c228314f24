"""Blocks of a grouped product's operands, by the TMA or by pointers.

An *operand* is (matrix,) if its members' rows lie one after another. It is (matrix, members, member
stride) if it is a stack of matrices. A *view* is (operand,), or for the TMA (operand, descriptor).
A *spot* is (member, row, rows that are the member's from there, column).
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.cast import from_e8m0
from steadfuse.ops.quant.kernels.places import MX, scale_window, window

LONG = tl.constexpr(1 << 30)


@triton.jit
def view_of(x: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, TMA: tl.constexpr) -> tl.tuple:
    """The TMA must stop at the end of a member, which one descriptor for all cannot know.

    So it gets two axes over the rows: one for where a block's live rows end, and a long one that
    leads up to there. A block with two live rows starts two short of that axis's end, and the rest
    of it is out of bounds. A third axis takes the long one's length back off the address, by
    wrapping around 2^64, as in Triton's ragged descriptors. Moving the base back would not do: the
    TMA reads there as it fills.
    """
    if TMA:
        ptr, n_rows, n_cols = x[0][0], tl.cast(x[0][1], tl.int32), tl.cast(x[0][2], tl.int32)
        stride = tl.cast(x[0][3], tl.int64)
        if len(x) == 1:
            descriptor = tl.make_tensor_descriptor(
                ptr,
                [LONG + 1, n_rows + 1, LONG, n_cols],
                [-stride + (1 << 34), stride, stride, 1],
                [1, 1, ROWS, COLS],
            )
        else:
            descriptor = tl.make_tensor_descriptor(
                ptr, [x[1], n_rows, n_cols], [tl.cast(x[2], tl.int64), stride, 1], [1, ROWS, COLS]
            )
        view: tl.tuple = (x, descriptor)
    else:
        view = (x,)
    return view


@triton.jit
def pairs_of_runs(
    weight: tl.tuple, run: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor_descriptor:
    """Reads a block of gate's rows and the same of up's at once, by (member, run, row, column).

    They then make one product. With two in a flattened loop, ptxas waits after each instruction.
    """
    matrix, members, member_stride = weight
    ptr, n_rows, n_cols, row_stride, _ = matrix
    outer, inner = tl.cast(member_stride, tl.int64), tl.cast(row_stride, tl.int64)
    return tl.make_tensor_descriptor(
        ptr,
        [members, n_rows // run, run, n_cols],
        [outer, run * inner, inner, 1],
        [1, 2, ROWS, COLS],
    )


@triton.jit
def _corner(x: tl.tuple, spot: tl.tuple) -> tl.tuple:
    member, row, live, column = spot
    if len(x) == 1:
        # The interpreter needs the tensor first.
        corner: tl.tuple = (LONG, row + live, -live + LONG, column)
    else:
        corner = (member, row, column)
    return corner


@triton.jit
def pointers_of(
    x: tl.tuple, spot: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """(pointers, mask). With an ALIGN of 1, the operand may have any strides."""
    member, row, live, column = spot
    DENSE: tl.constexpr = None if ALIGN == 1 else 1
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    if len(x) == 1:
        result = window(x[0], row, column, live, ROWS, COLS, DENSE, ALIGN)
    else:
        start = x[0][0] + tl.cast(member, tl.int64) * (x[2] // ALIGN * ALIGN)
        matrix = (start, x[0][1], x[0][2], x[0][3], x[0][4])
        result = window(matrix, row, column, ROWS, ROWS, COLS, DENSE, ALIGN)
    return result


@triton.jit
def load(
    view: tl.tuple, spot: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """With zeros outside the member."""
    if len(view) == 2:
        block = view[1].load(_corner(view[0], spot)).reshape(ROWS, COLS)
    else:
        pointers, inside = pointers_of(view[0], spot, ROWS, COLS, ALIGN)
        block = tl.load(pointers, mask=inside, other=0.0)
    return block


@triton.jit
def store(view: tl.tuple, spot: tl.tuple, block: tl.tensor, ALIGN: tl.constexpr) -> None:
    ROWS: tl.constexpr = block.shape[0]
    COLS: tl.constexpr = block.shape[1]
    block = block.to(view[0][0][0].dtype.element_ty)
    if len(view) == 2:
        view[1].store(_corner(view[0], spot), block.reshape(view[1].block_shape))
    else:
        pointers, inside = pointers_of(view[0], spot, ROWS, COLS, ALIGN)
        tl.store(pointers, block, mask=inside)


@triton.jit
def pieces_of(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Cut along the columns, so that what follows a product needs few registers at a time."""
    if block.shape[1] <= WIDTH:
        pieces: tl.tuple = (block,)
    else:
        left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        pieces = pieces_of(left, WIDTH) + pieces_of(right, WIDTH)
    return pieces


@triton.jit
def inverse_scales(
    scales: tl.tuple,
    member: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNWISE: tl.constexpr,
) -> tl.tensor:
    """[ROWS, 1] or [1, 1], for the block at a usage's padded (row, column)."""
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    place = (row, column if COLUMNWISE else row, row if COLUMNWISE else column, 0, 0, member)
    pointers, inside = scale_window(scales, place, ROWS, 1, WIDTH, COLUMNWISE, KIND, False, None)
    inverse = tl.load(pointers, mask=inside, other=0)
    if KIND == MX:
        inverse = from_e8m0(inverse)
    return inverse


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """Unless NARROW, Hopper's sums of FP8 products move into fp32 after each block."""
    if a.dtype.is_fp8() and not NARROW:
        total += tl.dot(a, b)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
