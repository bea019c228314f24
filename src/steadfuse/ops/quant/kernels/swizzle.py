"""Moves E8M0 scales between a plain matrix and the tiles of 128 x 4 that a GEMM reads.

Within a tile, (i, j) is at (i % 32) * 16 + (i // 32) * 4 + j.
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.groups import chunk_of
from steadfuse.ops.quant.kernels.places import CHUNK, swizzled_tile, window

WORDS = tl.constexpr(8)  # For each matrix of a list


@triton.jit
def _move(
    plain: tl.tuple,
    corner: tl.tuple,
    most: tl.tuple,
    tiles_ptr: tl.tensor,
    n_tiles: tl.tensor,
    TILES: tl.constexpr,
    INVERSE: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """A strip of tiles, from `corner` of `plain`. `most` limits its rows and its columns."""
    pointers, inside = window(plain, corner[0], corner[1], most[0], CHUNK, 4 * TILES, DENSE, 1)
    inside &= tl.arange(0, 4 * TILES)[None, :] < most[1]
    at = tl.arange(0, TILES * 512)
    real = at < tl.minimum(n_tiles, TILES).to(tl.int32) * 512
    if INVERSE:
        tiles = tl.load(tiles_ptr + at, mask=real, other=0).reshape(TILES, 32, 4, 4)
        tl.store(pointers, tiles.permute(2, 1, 0, 3).reshape(CHUNK, 4 * TILES), mask=inside)
    else:
        strip = tl.load(pointers, mask=inside, other=0).reshape(4, 32, TILES, 4)
        tl.store(tiles_ptr + at, strip.permute(2, 1, 0, 3).reshape(TILES * 512), mask=real)


@triton.jit
def _move_strip(
    plain: tl.tuple,
    tiles_ptr: tl.tensor,
    across: tl.tensor,
    strip: tl.tensor,
    TILES: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """`across` is the tiles in each row of them."""
    strips = tl.cdiv(across, TILES)
    down, right = (strip // strips).to(tl.int64), (strip % strips).to(tl.int64) * TILES
    corner, most = (down * CHUNK, right * 4), (CHUNK, 4 * TILES)
    tiles_ptr += (down * across + right) * 512
    if plain[4] == 1:
        _move(plain, corner, most, tiles_ptr, across - right, TILES, INVERSE, 1)
    elif plain[3] == 1:
        _move(plain, corner, most, tiles_ptr, across - right, TILES, INVERSE, 0)
    else:
        _move(plain, corner, most, tiles_ptr, across - right, TILES, INVERSE, None)


@triton.jit
def swizzle_kernel(
    plain: tl.tuple,
    tiles_ptr: tl.tensor,
    across: tl.tensor,
    TILES: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    _move_strip(plain, tiles_ptr, across, tl.program_id(0), TILES, INVERSE)


@triton.jit
def swizzle_list_kernel(
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    n_matrices: tl.tensor,
    TILES: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """A row of the table is: first program, address, offset in out, tiles across, and the plain
    matrix's sizes and strides."""
    program = tl.program_id(0)
    low, high = program * 0, n_matrices
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table_ptr + middle * WORDS) <= program
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    row: tl.tuple = ()
    for i in tl.static_range(WORDS):
        row += (tl.load(table_ptr + low * WORDS + i),)
    source, target = row[1].to(tl.pointer_type(tl.uint8)), out_ptr + row[2] // 16 * 16
    plain = (target if INVERSE else source, row[4], row[5], row[6], row[7])
    _move_strip(plain, source if INVERSE else target, row[3], program - row[0], TILES, INVERSE)


@triton.jit
def swizzle_group_kernel(
    plain: tl.tuple,
    tiles_ptr: tl.tensor,
    size: tl.tuple,
    table_ptr: tl.tensor,
    COLUMNWISE: tl.constexpr,
    COMPACT: tl.constexpr,
    TILES: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """A chunk is a row of tiles, or for the columnwise usage a column. `size` is that of the
    swizzled matrix."""
    chunk, other = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row, live, _, _, first, chunks, block = chunk_of(table_ptr, chunk)
    if COLUMNWISE:
        corner = (other * CHUNK, block.to(tl.int64) if COMPACT else chunk * 4)
        tile = swizzled_tile(other * CHUNK, chunk * 4, size, first, chunks)
        most = (CHUNK, tl.cdiv(live, 32))
        _move(plain, corner, most, tiles_ptr + tile * 512, 1, 1, INVERSE, None)
    else:
        corner = (row.to(tl.int64) if COMPACT else chunk * CHUNK, other * TILES * 4)
        tile, left = chunk * (size[1] // 4) + other * TILES, size[1] // 4 - other * TILES
        _move(plain, corner, (live, 4 * TILES), tiles_ptr + tile * 512, left, TILES, INVERSE, None)
