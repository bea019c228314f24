"""Tiles of q, k, v and their like, and products of them.

An *operand* is (pointer, batch stride, head stride, token stride). A *tile* is a tuple of one or
two blocks side by side, since a block's width is a power of two: 192 features are 128 and 64.
"""

import triton
import triton.language as tl


@triton.jit
def columns(D: tl.constexpr) -> tl.tuple:
    """The features in each block of a tile."""
    MAIN: tl.constexpr = 16 << ((D > 16) + (D > 48) + (D > 96) + (D > 192))
    blocks: tl.tuple = (tl.arange(0, MAIN),)
    if D > MAIN:
        blocks += (MAIN + tl.arange(0, 16 << ((D - MAIN > 16) + (D - MAIN > 32))),)
    return blocks


@triton.jit
def from_token(x: tl.tuple, batch: tl.tensor, token: tl.tensor, UNIT: tl.constexpr) -> tl.tuple:
    """(pointer, head stride, token stride). Strides come in UNITs, which shows their alignment."""
    head_stride, token_stride = x[2].to(tl.int64) * UNIT, x[3].to(tl.int64) * UNIT
    start = batch * (x[1].to(tl.int64) * UNIT) + token * token_stride
    return x[0] + start, head_stride, token_stride


@triton.jit
def _load(
    x: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    ptr, head_stride, token_stride = x
    ptr += head * head_stride + first * token_stride
    rows = tl.arange(0, ROWS)[:, None]
    cols = columns(D)
    tile: tl.tuple = ()
    for i in tl.static_range(len(cols)):
        real = (rows < length - first) & (cols[i][None, :] < (D + 7) // 8 * 8)
        tile += (tl.load(ptr + (rows * token_stride + cols[i][None, :]), mask=real, other=0.0),)
    return tile


@triton.jit
def load(
    x: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """The tile at `place` of the sequence at token `start`. Rows past its length are zero."""
    batch, head, first = place
    return _load(from_token(x, batch, start, 8), head, first, length, ROWS, D)


@triton.jit
def stream(
    x: tl.tuple,
    batch: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    """Prepares a sequence for many calls of `fetch`."""
    source = from_token(x, batch, start, 8)
    if TMA:
        ptr, head_stride, token_stride = source
        cols = columns(D)
        result: tl.tuple = ()
        for i in tl.static_range(len(cols)):
            shape = [heads, tl.maximum(length, 1), (D + 7) // 8 * 8]
            result += (
                tl.make_tensor_descriptor(
                    ptr, shape, [head_stride, token_stride, 1], [1, ROWS, cols[i].shape[0]]
                ),
            )
    else:
        result = (source, length)
    return result


@triton.jit
def fetch(
    source: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    if TMA:
        tile: tl.tuple = ()
        for i in tl.static_range(len(source)):
            block = source[i].load([head, first, i * source[0].block_shape[2]])
            tile += (block.reshape(ROWS, block.shape[2]),)
    else:
        tile = _load(source[0], head, first, source[1], ROWS, D)
    return tile


@triton.jit
def store(
    x: tl.tuple, place: tl.tuple, start: tl.tensor, room: tl.tensor, tile: tl.tuple, D: tl.constexpr
) -> None:
    batch, head, first = place
    ptr, head_stride, token_stride = from_token(x, batch, start + first, 1 if D % 8 else 8)
    ptr += head * head_stride
    rows = tl.arange(0, tile[0].shape[0])[:, None]
    cols = columns(D)
    for i in tl.static_range(len(cols)):
        inside = (rows < room - first) & (cols[i][None, :] < D)
        values = tile[i].to(ptr.dtype.element_ty)
        tl.store(ptr + (rows * token_stride + cols[i][None, :]), values, mask=inside)


@triton.jit
def row_index(place: tl.tuple, start: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """Where a tile's first query is in [batch, heads, queries]."""
    batch, head, first = place
    return (batch.to(tl.int64) * sizes[0] + head) * sizes[1] + (start + first)


@triton.jit
def zeros(ROWS: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    cols = columns(D)
    tile: tl.tuple = ()
    for i in tl.static_range(len(cols)):
        tile += (tl.zeros((ROWS, cols[i].shape[0]), tl.float32),)
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        result += (tile[i] * factor,)
    return result


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) > 1:
        total += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return total


@triton.jit
def all_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a @ b.T"""
    total = tl.dot(a[0], tl.trans(b[0]), input_precision="ieee")
    if len(a) > 1:
        total = tl.dot(a[1], tl.trans(b[1]), total, input_precision="ieee")
    return total


@triton.jit
def add_product(total: tl.tuple, weights: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """total + weights @ tile"""
    weights = weights.to(tile[0].dtype)
    result: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        result += (tl.dot(weights, tile[i], total[i], input_precision="ieee"),)
    return result
