"""A row's cross-entropy, and its gradient in the logits' place.

With n classes and a smoothing of e, the wanted distribution is q = (1 - e) * onehot + e / n:

    loss = logsumexp(logits) - sum(q * logits)        gradient = softmax(logits) - q
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.places import window

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tuple,
    targets: tl.tuple,
    factors: tl.tuple,
    loss_ptr: tl.tensor,
    n: tl.tensor,
    ignored: tl.tensor,
    smoothing: tl.tensor,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Rows have `n` logits and then padding. With `factors`, they become gradients times those,
    and the padding zeros."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets[0] + row * targets[3]).to(tl.int64)
    known = (target >= 0) & (target < n)
    chosen = tl.load(logits[0] + row * logits[3] + target, mask=known, other=float("nan"))
    cols = tl.arange(0, COLS)[None, :]

    # The peak starts finite, so that a stretch of -inf gives zeros.
    peak, mass, total = tl.full((), -3e38, tl.float32), 0.0, 0.0
    for column in range(0, n, COLS):
        pointers, inside = window(logits, row, column, 1, 1, COLS, 1, ALIGN)
        values = tl.load(pointers, mask=inside).to(tl.float32)
        real = cols < n - column
        if smoothing > 0:
            total += tl.sum(tl.where(real, values, 0.0))
        values = tl.where(real, values, float("-inf"))
        higher = tl.maximum(peak, tl.max(values))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp2((values - higher) * LOG2E))
        peak = higher
    loss = peak - (1 - smoothing) * chosen.to(tl.float32) - smoothing * total / n + tl.log(mass)
    tl.store(loss_ptr + row, tl.where(target == ignored, 0.0, loss))

    if factors is not None:
        factor = tl.load(factors[0] + row * factors[3])
        factor = tl.where(target == ignored, 0.0, tl.where(known, factor, float("nan")))
        per_mass, floor, top = factor / mass, factor * smoothing / n, factor * (1 - smoothing)
        last = (n - 1) // COLS * COLS
        for back in range(0, n, COLS):  # From the end, which is still in L2
            pointers, inside = window(logits, row, last - back, 1, 1, COLS, 1, ALIGN)
            values = tl.load(pointers, mask=inside).to(tl.float32)
            gradient = tl.exp2((values - peak) * LOG2E) * per_mass - floor
            place = (target - (last - back)).to(tl.int32)
            gradient = tl.where(cols == place, gradient - top, gradient)
            tl.store(pointers, tl.where(cols < n - (last - back), gradient, 0.0), mask=inside)


@triton.jit
def scaled_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, factor_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if (tl.program_id(0).to(tl.int64) + 1) * BLOCK <= n:  # Without a mask, it moves vectors.
        tl.store(out_ptr + at, tl.load(x_ptr + at) * tl.load(factor_ptr))
    else:
        tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) * tl.load(factor_ptr), mask=at < n)
