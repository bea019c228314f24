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
def _pairs(
    ptr: tl.tensor,
    step: tl.tensor,
    n_pairs: tl.tensor,
    real: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> tl.tuple:
    """The first and the second of each, in fp32 and NaN where not `real`. Unless DOUBLE, a pair has
    one value for both."""
    WIDTH: tl.constexpr = 2 * PAIRS if INTERLEAVED and DOUBLE else PAIRS
    at = tl.arange(0, WIDTH)[None, :]
    inside = real & (at < n_pairs * (WIDTH // PAIRS))
    ptr += at.to(tl.int64) * step
    a = tl.load(ptr, mask=inside, other=float("nan")).to(tl.float32)
    if not DOUBLE:
        b = a
    elif INTERLEAVED:
        a, b = a.reshape(a.shape[0], PAIRS, 2).split()
    else:
        b = tl.load(ptr + tl.cast(n_pairs, tl.int64) * step, mask=inside, other=float("nan")).to(
            tl.float32
        )
    return a, b


@triton.jit
def _row(tensor: tl.tuple, index: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    """(pointer, step along it). `tensor` is (pointer, strides)."""
    ptr, strides = tensor
    start = index[0].to(tl.int64) * strides[0]
    for i in tl.static_range(1, len(index)):
        start += index[i].to(tl.int64) * strides[i]
    return ptr + start // ALIGN * ALIGN, strides[len(index)] if ALIGN == 1 else 1


@triton.jit
def rope_kernel(
    out_ptr: tl.tensor,
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    starts: tl.tuple,
    dims: tl.tuple,
    n_rows: tl.tensor,
    width: tl.tensor,
    n_pairs: tl.tensor,
    n_positions: tl.tensor,
    BATCH: tl.constexpr,
    SEQUENCE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_FEATURE: tl.constexpr,
    BACKWARD: tl.constexpr,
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
    width, n_pairs = width // ALIGN * ALIGN, n_pairs // ALIGN * ALIGN
    x_ptr, step = _row(x, index, ALIGN)
    a, b = _pairs(x_ptr, step, n_pairs, real, PAIRS, INTERLEAVED, True)

    position = index[SEQUENCE]
    if starts is not None:
        position = _position(position, starts)
    listed = real & (position >= 0) & (position < n_positions)
    c, s = _row(cos, (index[BATCH], position), ALIGN), _row(sin, (index[BATCH], position), ALIGN)
    cos_a, cos_b = _pairs(c[0], c[1], n_pairs, listed, PAIRS, INTERLEAVED, PER_FEATURE)
    sin_a, sin_b = _pairs(s[0], s[1], n_pairs, listed, PAIRS, INTERLEAVED, PER_FEATURE)
    if BACKWARD:
        sin_a, sin_b = -sin_b, -sin_a
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    a, b = (a * cos_a - b * sin_a).to(DTYPE), (b * cos_b + a * sin_b).to(DTYPE)

    out_ptr += rows.to(tl.int64) * width
    if INTERLEAVED:
        both = tl.arange(0, 2 * PAIRS)[None, :]
        turned = tl.join(a, b).reshape(ROWS, 2 * PAIRS)
        tl.store(out_ptr + both, turned, mask=real & (both < 2 * n_pairs))
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        tl.store(out_ptr + pairs, a, mask=real & (pairs < n_pairs))
        tl.store(out_ptr + n_pairs + pairs, b, mask=real & (pairs < n_pairs))
    if REST > 0:
        others = 2 * n_pairs + tl.arange(0, REST)[None, :]
        kept = real & (others < width)
        tl.store(
            out_ptr + others, tl.load(x_ptr + others.to(tl.int64) * step, mask=kept), mask=kept
        )
