"""The gated activation and its gradient, on blocks in registers.

    h = scale * gate * sigmoid(alpha * gate) * (up + offset)

Before that, gate is capped at `limit`, and up is held within it. A block of z, the matrix that has
both, is (gate, up) if those lie apart. It is (both,) if they alternate in runs of RUN columns.
"""

import triton
import triton.language as tl


@triton.jit
def separated(z: tl.tuple, RUN: tl.constexpr) -> tl.tuple:
    if RUN is not None:
        ROWS: tl.constexpr = z[0].shape[0]
        COLS: tl.constexpr = z[0].shape[1] // 2
        pairs = z[0].reshape(ROWS, COLS // RUN, 2, RUN).permute(0, 1, 3, 2)
        gate, up = pairs.reshape(ROWS, COLS, 2).split()
        z = (gate, up)
    return z


@triton.jit
def interleaved(z: tl.tuple, RUN: tl.constexpr) -> tl.tuple:
    if RUN is not None:
        ROWS: tl.constexpr = z[0].shape[0]
        COLS: tl.constexpr = z[0].shape[1]
        pairs = tl.join(z[0], z[1]).reshape(ROWS, COLS // RUN, RUN, 2)
        z = (pairs.permute(0, 1, 3, 2).reshape(ROWS, 2 * COLS),)
    return z


@triton.jit
def column_of(feature: tl.tensor, run: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where z's block for the features from `feature` starts."""
    return feature + (feature if RUN is not None else feature // run * run)


@triton.jit
def _factors(z: tl.tuple, glu: tl.tuple, CLAMPED: tl.constexpr) -> tl.tuple:
    gate, up = z[0].to(tl.float32), z[1].to(tl.float32)
    alpha, limit, offset = glu
    if CLAMPED:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    if z[0].dtype == tl.float32:
        sigmoid = 1 / (1 + tl.exp(gate * -alpha))
    else:  # Half of the instructions, and off by a few units of fp32's last place
        root = tl.rsqrt(1 + tl.exp2(gate * (alpha * -1.4426950408889634)))
        sigmoid = root * root
    return gate, sigmoid, up + offset


@triton.jit
def activation(z: tl.tuple, scale: tl.tensor, glu: tl.tuple, CLAMPED: tl.constexpr) -> tl.tensor:
    gate, sigmoid, up = _factors(z, glu, CLAMPED)
    return gate * sigmoid * up * scale


@triton.jit
def gradients(
    dh: tl.tensor, z: tl.tuple, scale: tl.tensor, glu: tl.tuple, CLAMPED: tl.constexpr
) -> tl.tuple:
    """(gate's, up's, the activation before its scale)"""
    raw_gate, raw_up = z[0].to(tl.float32), z[1].to(tl.float32)
    gate, sigmoid, up = _factors(z, glu, CLAMPED)
    swish, dh = gate * sigmoid, dh * scale
    d_gate, d_up = dh * up * (sigmoid + glu[0] * swish * (1 - sigmoid)), dh * swish
    if CLAMPED:
        d_gate = tl.where(raw_gate > glu[1], 0.0, d_gate)
        d_up = tl.where(tl.abs(raw_up) > glu[1], 0.0, d_up)
    return d_gate, d_up, swish * up
