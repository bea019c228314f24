"""Which tile a program works on.

A *side* is (cu_seqlens, cu_seqlens_padded, tokens) for the queries or for the keys. A *span* is one
sequence's (first token, length) on the query side and then on the key side. A sequence's *room* is
its length with the padding after it.
"""

import triton
import triton.language as tl

from steadfuse.ops.attention.kernels.band import reach
from steadfuse.ops.layout.kernels import divide

_FIELDS = tl.constexpr(8)
_GRADES = tl.constexpr(16)


@triton.jit
def _entry(vector: tl.tuple, n: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Entry n of a cumulative vector, which is 0 before its first and `tokens` after its last."""
    value = tl.load(vector[0] + n.to(tl.int64) * vector[1], mask=(n >= 0) & (n <= count), other=0)
    return tl.where(n > count, tokens, value)


@triton.jit
def _start(side: tl.tuple, n: tl.tensor, count: tl.tensor) -> tl.tensor:
    # Clamped, so that no value of cu_seqlens leads outside a tensor.
    return tl.minimum(tl.maximum(_entry(side[1], n, count, side[2]), 0), side[2]).to(tl.int32)


@triton.jit
def extent(side: tl.tuple, n: tl.tensor, count: tl.tensor, PACKED: tl.constexpr) -> tl.tuple:
    """(first token, length, room) of sequence n.

    The packed tokens before the first sequence and after the last are the rooms of two empty
    sequences, -1 and `count`.
    """
    if PACKED:
        start = _start(side, n, count)
        room = tl.maximum(_start(side, n + 1, count) - start, 0)
    else:
        start = n * 0
        room = start + side[2]
    if side[0] is None:
        length = room
    else:
        length = _entry(side[0], n + 1, count, 0) - _entry(side[0], n, count, 0)
        length = tl.minimum(tl.maximum(length, 0), room).to(tl.int32)
    return start, tl.where((n >= 0) & (n < count), length, 0), room


@triton.jit
def owner(
    side: tl.tuple, index: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, SPARE: tl.constexpr
) -> tl.tuple:
    """The packed sequence that has the tile `index`, and that tile's number within it.

    Sequence n's tiles begin at start // ROWS + SPARE * (n + 1). One spare tile each is enough for
    any lengths, and takes no running sum: starts of 0, 5 and 6 in tiles of 4 give 1, 3 and 4.
    """
    low = tl.full(index.shape, -1, tl.int32)
    width = count + 2
    while width > 1:
        probe = low + width // 2
        low = tl.where(
            _start(side, probe, count) // ROWS + SPARE * (probe + 1) <= index, probe, low
        )
        width -= width // 2
    return low, index - (_start(side, low, count) // ROWS + SPARE * (low + 1))


@triton.jit
def slot(n: tl.tensor, q_start: tl.tensor) -> tl.tensor:
    """Where packed sequence n's rows begin among the `saved` ones, in sixteens."""
    return q_start // 16 + n + 1


@triton.jit
def schedule_kernel(
    table_ptr: tl.tensor,
    q_side: tl.tuple,
    kv_side: tl.tuple,
    count: tl.tensor,
    tiles: tl.tensor,
    band: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the tiles of sequences whose lengths are on the device, each BLOCK longest first."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    listed = index < tiles
    if PACKED:
        n, tile = owner(kv_side if KEYS else q_side, index, count, ROWS, 1)
    else:
        n, tile = index // (tiles // count), index % (tiles // count)
    q_start, queries, q_room = extent(q_side, n, count, PACKED)
    k_start, keys, k_room = extent(kv_side, n, count, PACKED)
    tile = tl.maximum(tile, 0)
    start, stop = reach(tile * ROWS, (q_start, queries, k_start, keys), band, ROWS, KEYS)
    work = tl.where(listed, tl.maximum(stop - start, 0), 0)

    # A stable counting sort into a few grades, so that neighbours still share the L2 cache.
    grade = _GRADES - 1 - work // (tl.max(work) // _GRADES + 1)
    member = (grade[:, None] == tl.arange(0, _GRADES)[None, :]).to(tl.int32)
    totals = tl.sum(member, 0)
    ranks = tl.cumsum(member, 0) + (tl.cumsum(totals, 0) - totals)[None, :]
    position = tl.program_id(0) * BLOCK + tl.sum(member * ranks, 1) - 1

    batch, rows = n * 0 if PACKED else n, slot(n, q_start) if PACKED else n * 0
    fields = (batch, tile, k_room if KEYS else q_room, rows, q_start, queries, k_start, keys)
    for i in tl.static_range(len(fields)):
        tl.store(table_ptr + position.to(tl.int64) * _FIELDS + i, fields[i], mask=listed)


@triton.jit
def locate(
    table_ptr: tl.tensor, order: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """This program's (batch, head, first row), and its sequence's room, span and slot.

    Heads run in sections that fit the L2 cache together, and each section's longest tiles first.
    """
    section, tiles, heads = order
    rest, member = divide(tl.program_id(0), section)
    rest, tile = divide(rest, tiles)
    batch, head = divide(rest * section[0] + member, heads)
    if table_ptr is None:
        _, queries, keys = sizes
        span = (tile * 0, queries, tile * 0, keys)
        room, rows = keys if KEYS else queries, tile * 0
        if not KEYS:
            tile = tiles[0] - 1 - tile
    else:
        entry = table_ptr + tile.to(tl.int64) * _FIELDS
        batch, tile, room = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        rows = tl.load(entry + 3)
        span = (tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6), tl.load(entry + 7))
    return (batch, head, tile * ROWS), room, span, rows
