"""Turns each pair (a, b) of a head's features to (a cos - b sin, b cos + a sin)."""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import divide


@triton.jit
def _position(token: tl.tensor, starts: tl.tuple) -> tl.tensor:
    """Within its sequence, and 0 past the last. `starts` is (pointer, stride, count, steps)."""
    ptr, stride, count, steps = starts
    low = token * 0
    for step in range(steps):  # To the last start that is not past the token
        probe = low + (1 << (steps - 1 - step))
        start = tl.load(ptr + probe.to(tl.int64) * stride, mask=probe < count, other=0)
        low = tl.where((probe < count) & (start <= token), probe, low)
    start = tl.load(ptr + low.to(tl.int64) * stride)
    return tl.where(low < count - 1, token - start, 0)


@triton.jit
def _angles(
    table: tl.tuple,
    batch: tl.tensor,
    position: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """A table is (pointer, strides). Where it ends, a result is NaN."""
    ptr, strides = table
    start = batch.to(tl.int64) * strides[0] + position.to(tl.int64) * strides[1]
    ptr += start // ALIGN * ALIGN + (pairs * strides[2] if ALIGN == 1 else pairs)
    return tl.load(ptr, mask=inside, other=float("nan")).to(tl.float32)


@triton.jit
def rope_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    starts: tl.tuple,
    strides: tl.tuple,
    dims: tl.tuple,
    n_rows: tl.tensor,
    width: tl.tensor,
    n_pairs: tl.tensor,
    n_positions: tl.tensor,
    sign: tl.tensor,
    BATCH: tl.constexpr,
    SEQUENCE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """A row is one head of one token, at three indices of which `dims` has the last two sizes.
    BATCH and SEQUENCE say which is which. Up to REST features after the pairs are copied."""
    rows = tl.program_id(0).to(n_rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    rest, third = divide(rows, dims[1])
    first, second = divide(rest, dims[0])
    index, real = (first, second, third), rows < n_rows
    start = first.to(tl.int64) * strides[0] + second.to(tl.int64) * strides[1]
    x_ptr += (start + third.to(tl.int64) * strides[2]) // ALIGN * ALIGN
    width, n_pairs = width // ALIGN * ALIGN, n_pairs // ALIGN * ALIGN
    out_ptr += rows.to(tl.int64) * width
    step = strides[3] if ALIGN == 1 else 1

    pairs = tl.arange(0, PAIRS)[None, :]
    inside = real & (pairs < n_pairs)
    if INTERLEAVED:
        both = tl.arange(0, 2 * PAIRS)[None, :]
        wanted = real & (both < 2 * n_pairs)
        a, b = (
            tl.load(x_ptr + both.to(tl.int64) * step, mask=wanted).reshape(ROWS, PAIRS, 2).split()
        )
    else:
        a = tl.load(x_ptr + pairs.to(tl.int64) * step, mask=inside)
        b = tl.load(x_ptr + (n_pairs + pairs).to(tl.int64) * step, mask=inside)

    position = index[SEQUENCE]
    if starts is not None:
        position = _position(position, starts)
    listed = inside & (position >= 0) & (position < n_positions)
    c = _angles(cos, index[BATCH], position, pairs, listed, ALIGN)
    s = _angles(sin, index[BATCH], position, pairs, listed, ALIGN) * sign
    a, b = a.to(tl.float32), b.to(tl.float32)
    a, b = (
        (a * c - b * s).to(out_ptr.dtype.element_ty),
        (b * c + a * s).to(out_ptr.dtype.element_ty),
    )

    if INTERLEAVED:
        tl.store(out_ptr + both, tl.join(a, b).reshape(ROWS, 2 * PAIRS), mask=wanted)
    else:
        tl.store(out_ptr + pairs, a, mask=inside)
        tl.store(out_ptr + n_pairs + pairs, b, mask=inside)
    if REST > 0:
        others = 2 * n_pairs + tl.arange(0, REST)[None, :]
        kept = real & (others < width)
        tl.store(
            out_ptr + others, tl.load(x_ptr + others.to(tl.int64) * step, mask=kept), mask=kept
        )
