"""Both usages of a matrix from one read, and the way back."""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import prefetch_bytes
from steadfuse.ops.quant.kernels import cast
from steadfuse.ops.quant.kernels.measure import raise_to, read
from steadfuse.ops.quant.kernels.places import (
    MX,
    ROW,
    SQUARE,
    data_window,
    dealt,
    locate,
    scale_window,
    window,
)


@triton.jit
def _in_fours(x: tl.tensor) -> tl.tensor:
    """x again, with each four adjacent values in adjacent registers. A cast then packs them into
    a word as it goes, where it would otherwise take words apart byte by byte."""
    even, odd = x.reshape(x.shape[0], x.shape[1] // 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(x.shape)


@triton.jit
def write_usage(
    x: tl.tensor,
    usage: tl.tuple,
    place: tl.tuple,
    rule: tl.tuple,
    COLUMNWISE: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_2: tl.constexpr,
    SWIZZLED: tl.constexpr,
    NATIVE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Casts and stores a tile of one usage, which is (values, scales).

    The scales of a TENSOR or a ROW are read. Those of blocks are worked out, and written.
    """
    data, scales = usage
    FP8: tl.constexpr = data[0].dtype.element_ty
    ROWS: tl.constexpr = x.shape[0]
    COLS: tl.constexpr = x.shape[1]
    BLOCKS: tl.constexpr = 1 if KIND <= ROW else COLS // WIDTH
    DENSE: tl.constexpr = 1 if KIND == SQUARE or (KIND == MX and not COLUMNWISE) else 0
    at, real = scale_window(scales, place, ROWS, BLOCKS, WIDTH, COLUMNWISE, KIND, SWIZZLED, DENSE)
    if KIND <= ROW:
        x *= tl.load(at, mask=real, other=1.0)
    else:
        amax = cast.amax_of(cast.in_blocks(x, WIDTH), 2)
        if KIND == SQUARE:
            amax = tl.max(amax, 0, keep_dims=True)
        if KIND == MX:
            scale, inverse = cast.mx_scale_for(amax, FP8)
        else:
            scale, inverse = cast.scale_for(amax, rule, POWER_OF_2)
        tl.store(at, inverse, mask=real)
        x = cast.times_blocks(x, scale)
    # A thread reads as many columns as it writes. With fewer, it has more rows for each scale.
    # Triton would also widen the read to match a columnwise store of the same shape.
    VECTOR: tl.constexpr = 8 if RUN > 1 and (ROWS == COLS or not COLUMNWISE) else 16
    DEAL: tl.constexpr = 1 if COLUMNWISE else RUN
    if COLUMNWISE and RUN >= 4:
        x = _in_fours(x)
    pointers, inside = data_window(data, place, ROWS, COLS, COLUMNWISE, 1, VECTOR, DEAL)
    tl.store(pointers, dealt(cast.to_fp8(x, FP8, NATIVE), DEAL), mask=inside)


@triton.jit
def quantize_kernel(
    x: tl.tuple,
    norm: tl.tuple,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    sums: tl.tuple,
    amax_ptr: tl.tensor,
    table_ptr: tl.tensor,
    across: tl.tuple,
    rule: tl.tuple,
    ahead: tl.tuple,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_2: tl.constexpr,
    SWIZZLED: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    KEEP_OVERFLOW: tl.constexpr,
) -> None:
    """`sums` gets a row of column sums from each row of tiles.

    `ahead` is (x's bytes, a program's share of them, how far ahead it prefetches that).
    """
    if ahead is not None:
        start = tl.program_id(0).to(tl.int64) * ahead[1] + ahead[2]
        size = tl.minimum(ahead[0] - start, ahead[1]).to(tl.int32)
        prefetch_bytes(x[0].to(tl.int64) + start, size)
    place = locate(tl.program_id(0), across, table_ptr, ROWS, COLS)
    values = read(x, norm, place, ROWS, COLS, RUN, DENSE, ALIGN, KEEP_OVERFLOW)
    if rowwise is not None:
        write_usage(
            values, rowwise, place, rule, False, KIND, WIDTH, POWER_OF_2, SWIZZLED, NATIVE, RUN
        )
    if sums is not None:
        pointers, inside = window(sums, place[1] // ROWS, place[2], 1, 1, COLS, 1, 1)
        tl.store(pointers, tl.sum(values, 0, keep_dims=True), mask=inside)
    if amax_ptr is not None:
        raise_to(amax_ptr + place[5], cast.amax_of(values, None), None)
    if columnwise is not None:
        turned = tl.trans(values)
        write_usage(
            turned, columnwise, place, rule, True, KIND, WIDTH, POWER_OF_2, SWIZZLED, NATIVE, RUN
        )


@triton.jit
def add_sums_kernel(
    out_ptr: tl.tensor,
    sums: tl.tuple,
    offsets_ptr: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Adds up each member's rows of `sums`, which came from tiles of ROWS rows."""
    column, member = tl.program_id(0).to(tl.int64) * COLS, tl.program_id(1)
    if offsets_ptr is None:
        start, stop = 0, sums[1]
    else:
        padded_ptr = offsets_ptr + 2 * (tl.num_programs(1) + 1) + member
        start, stop = tl.load(padded_ptr) // ROWS, tl.load(padded_ptr + 1) // ROWS
    total = tl.zeros((STEP, COLS), tl.float32)
    for row in range(start, stop, STEP):
        pointers, inside = window(
            sums, tl.cast(row, tl.int64), column, stop - row, STEP, COLS, 1, 1
        )
        total += tl.load(pointers, mask=inside, other=0.0)
    cols = column + tl.arange(0, COLS)
    tl.store(out_ptr + member.to(tl.int64) * sums[2] + cols, tl.sum(total, 0), mask=cols < sums[2])


@triton.jit
def dequantize_kernel(
    out: tl.tuple,
    data: tl.tuple,
    scales: tl.tuple,
    table_ptr: tl.tensor,
    across: tl.tuple,
    COLUMNWISE: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    SWIZZLED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
) -> None:
    place = locate(tl.program_id(0), across, table_ptr, ROWS, COLS)
    DOWN: tl.constexpr = COLS if COLUMNWISE else ROWS
    ALONG: tl.constexpr = ROWS if COLUMNWISE else COLS
    pointers, inside = data_window(data, place, DOWN, ALONG, COLUMNWISE, DENSE, ALIGN)
    values = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
    BLOCKS: tl.constexpr = 1 if KIND <= ROW else ALONG // WIDTH
    at, real = scale_window(scales, place, DOWN, BLOCKS, WIDTH, COLUMNWISE, KIND, SWIZZLED, None)
    inverse = tl.load(at, mask=real, other=0)
    if KIND == MX:
        inverse = cast.from_e8m0(inverse)
    values = cast.times_blocks(values, inverse)
    if COLUMNWISE:
        values = tl.trans(values)
    if table_ptr is not None:
        values = tl.where(tl.arange(0, ROWS)[:, None] < place[3], values, 0.0)
    targets, wanted = data_window(out, place, ROWS, COLS, False, 1, OUT_ALIGN)
    tl.store(targets, values, mask=wanted)
