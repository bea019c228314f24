"""From products to logits and probabilities: masks, bias, ALiBi, sinks and dropout.

These take `rows` (queries) and `cols` (keys) that broadcast to a tile, so they serve its transpose
too. PLAIN logits stay unscaled, and their scale joins the exponential's one multiply-add.
"""

import math

import triton
import triton.language as tl

from steadfuse.ops.attention import hashing

LOG2E = tl.constexpr(math.log2(math.e))
HIDDEN = tl.constexpr(-math.inf)
_LN2_HIGH = tl.constexpr(355 / 512)  # So short that its products with those powers are exact
_LN2_LOW = tl.constexpr(math.log(2) - 355 / 512)
_FIRST = tl.constexpr(hashing.FIRST)
_SECOND = tl.constexpr(hashing.SECOND)
_STEP = tl.constexpr(hashing.STEP)


@triton.jit
def _gather(
    x: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sizes: tl.tuple,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Reads a mask or a bias. Where left out, its query stride is 0 and its key stride 1."""
    ptr = x[0] + (batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[2]) * ALIGN
    inside = cols < sizes[2] // ALIGN * ALIGN
    if len(x) < 5:
        ptr += cols
    else:
        ptr += cols.to(tl.int64) * x[4]
    if len(x) > 3:
        ptr += rows.to(tl.int64) * x[3] * ALIGN
        inside &= rows < sizes[1]
    return tl.load(ptr, mask=inside, other=0)


@triton.jit
def adjusted(
    s: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tuple,
    sizes: tl.tuple,
    band: tl.tuple,
    terms: tl.tuple,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Applies `terms`, which is (scale, bias, ALiBi's slopes, mask)."""
    q_start, queries, k_start, keys = span
    if not PLAIN:
        s *= terms[0]
    if terms[1] is not None:
        bias = _gather(terms[1], batch, head, q_start + rows, k_start + cols, sizes, ALIGN)
        s += bias.to(tl.float32)
    if terms[2] is not None:
        slope = tl.load(terms[2][0] + batch * terms[2][1] + head * terms[2][2]).to(tl.float32)
        diagonal = rows + (keys - queries) * band[2]
        s -= slope * tl.abs(diagonal - cols).to(tl.float32)
    if terms[3] is not None:
        hidden = _gather(terms[3], batch, head, q_start + rows, k_start + cols, sizes, ALIGN)
        s = tl.where(hidden != 0, HIDDEN, s)
    return s


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits: one with nothing visible then gives zeros, not NaN."""
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def normaliser(peak: tl.tensor, total: tl.tensor, sink: tl.tuple, head: tl.tensor) -> tl.tuple:
    """For rows that sum to total * exp(peak): the factor of their output, and the log of their
    denominator with the sink, as the sum of two parts."""
    share = 1.0
    if sink is not None:
        logit = tl.load(sink[0] + head * sink[1]).to(tl.float32)
        top = tl.maximum(peak, logit)
        share = tl.exp(peak - finite(top))
        peak, total = top, total * share + tl.exp(logit - finite(top))
    total = tl.where(total == 0, 1.0, total)
    return share / total, peak, tl.log(total)


@triton.jit
def store_sink_terms(
    terms: tl.tuple, at: tl.tensor, ours: tl.tensor, sink: tl.tuple, head: tl.tensor, row: tl.tuple
) -> None:
    """The two factors of each row's share in the sink's gradient. `row` is (delta, lse, gain)."""
    delta, lse, gain = row
    logit = tl.load(sink[0] + head * sink[1]).to(tl.float32)
    tl.store(terms[0] + at, delta, mask=ours)
    tl.store(terms[1] + at, tl.exp(logit - finite(lse)) * gain, mask=ours)


@triton.jit
def _precise_exp(x: tl.tensor) -> tl.tensor:
    """Takes whole powers of two out first, since x * LOG2E alone loses as many bits as x has."""
    x = tl.where(x < -120.0, -120.0, x)  # Still gives zero.
    whole = tl.floor(x * LOG2E + 0.5)
    return tl.exp2((x - whole * _LN2_HIGH - whole * _LN2_LOW) * LOG2E) * tl.exp2(whole)


@triton.jit
def probabilities(
    s: tl.tensor,
    shift: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    PLAIN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`shift` is the log-sum-exp, in base 2 if PLAIN, and `gain` makes up for its rounding."""
    if PLAIN:
        p = tl.exp2(s * (scale * LOG2E) - shift)
    elif DTYPE.primitive_bitwidth == 32:
        p = _precise_exp(s - shift) * gain
    else:
        p = tl.exp2((s - shift) * LOG2E) * gain
    return p


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def kept(
    dropout: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tuple,
    sizes: tl.tuple,
) -> tl.tensor:
    """`dropout` is (seed, threshold, the factor of what is kept)."""
    low, high = tl.load(dropout[0]).to(tl.uint32), tl.load(dropout[0] + 1).to(tl.uint32)
    matrix = _mix(low + (batch * sizes[0] + head).to(tl.uint32)) ^ high
    row = _mix(matrix + (span[0] + rows).to(tl.uint32))
    entry = _mix(row + (span[2] + cols).to(tl.uint32) * _STEP)
    return entry >= dropout[1].to(tl.uint32) << 3
