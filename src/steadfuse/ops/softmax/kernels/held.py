"""A row that is held in registers: its pieces, and sums over them.

Memory is addressed in tiles of [rows, columns], which every Triton spreads over threads column
first. Arithmetic sees them as [rows, lanes, VEC] and the edges as [rows, lanes, 1]. Axis 2 then
lies within a thread, so the edges cost it one value and no exchange of their own.
"""

import triton
import triton.language as tl

from steadfuse.ops.softmax.kernels import rows


@triton.jit
def pieces_of(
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
        pieces += (rows.body_piece(i * CHUNK + tl.arange(0, CHUNK)[None, :], span, VEC, CAUSAL),)
    if RAGGED:
        pieces += (rows.edge_piece(span, True, CHUNK // VEC, VEC),)
    return pieces


@triton.jit
def in_lanes(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], LANES, tile.shape[1] // LANES))


@triton.jit
def load(start: tl.tensor, step: tl.tensor, pieces: tl.tuple, VEC: tl.constexpr) -> tl.tuple:
    """Issues all loads before any arithmetic, so that they are in flight together."""
    values: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        values += (in_lanes(rows.load(start, step, pieces[i], ""), pieces[0][0].shape[1] // VEC),)
    return values


@triton.jit
def load_shifted(
    start: tl.tensor, pieces: tl.tuple, span: tl.tuple, CHUNKS: tl.constexpr, VEC: tl.constexpr
) -> tl.tuple:
    """`load` for bytes at any address: each vector is cut from the two words that it spans."""
    LANES: tl.constexpr = pieces[0][0].shape[1] // VEC
    WORD: tl.constexpr = tl.uint64 if VEC == 8 else tl.uint32
    address = start.to(tl.int64)
    words = (address & -VEC).to(tl.pointer_type(WORD))
    shift = (address & (VEC - 1)).to(WORD) * 8
    values: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        vectors = i * LANES + tl.arange(0, LANES)[None, :]
        wanted = vectors * VEC < tl.minimum(span[3], span[1])
        low = tl.load(words + vectors, mask=wanted, other=0)
        high = tl.load(words + vectors + 1, mask=wanted & (shift != 0), other=0)
        packed = (low >> shift) | (high << ((8 * VEC - shift) & (8 * VEC - 1)))
        values += ((packed[:, :, None] >> (8 * tl.arange(0, VEC)).to(WORD)).to(tl.uint8),)
    if len(pieces) > CHUNKS:
        values += (in_lanes(rows.load(start, None, pieces[CHUNKS], ""), LANES),)
    return values


@triton.jit
def store(start: tl.tensor, piece: tl.tuple, values: tl.tensor) -> None:
    rows.store(start, piece, tl.reshape(values, piece[3].shape))


@triton.jit
def chunks_in_use(
    out: tl.tensor,
    pieces: tl.tuple,
    span: tl.tuple,
    n_cols: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    VEC: tl.constexpr,
    SKIP: tl.constexpr,
) -> tl.tensor:
    """How many chunks of the row need arithmetic. SKIP zeroes those beyond the triangle."""
    end = n_cols // VEC * VEC
    if SKIP:
        end = tl.max(tl.minimum(span[3], span[1]))
    used = tl.maximum(tl.cdiv(end, CHUNK), 1)  # An empty row still has edges, or a sink.
    if SKIP:
        for i in tl.static_range(1, CHUNKS):
            tl.store(out + pieces[i][0], 0.0, mask=pieces[i][3] & (used <= i))
    return used


@triton.jit
def row_sum(tiles: tl.tuple, USED: tl.constexpr) -> tl.tensor:
    """Of USED chunks, and of the edges if they follow."""
    body = tiles[0]
    for i in tl.static_range(1, USED):
        body += tiles[i]
    lanes = tl.sum(body, 2, keep_dims=True)
    if len(tiles) > USED:
        lanes += tiles[USED]
    return tl.sum(lanes, 1, keep_dims=True)
