"""The cast to FP8, and each rule for its scale. For any kernel that holds a tile in fp32.

An *amax* is the largest magnitude among some values, leaving out NaN. Values are multiplied by a
*scale*, and its *inverse* is what is stored.
"""

import triton
import triton.language as tl

_EXPONENT = tl.constexpr(0x7F800000)
_SMALLEST_POWER = tl.constexpr(0x00400000)  # The bits of 2^-127, which is subnormal


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.int32, bitcast=True)


@triton.jit
def from_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def largest(FP8: tl.constexpr) -> tl.tensor:
    return tl.full((), 448 if FP8.is_fp8e4nv() else 240 if FP8.is_fp8e4b8() else 57344, tl.float32)


@triton.jit
def amax_of(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(x), AXIS), 0.0)  # The zero is for nothing but NaNs.


@triton.jit
def infinity_as_nan(x: tl.tensor) -> tl.tensor:
    """The cast saturates, which would hide an overflow from a loss scaler."""
    return tl.fma(x, 0.0, x)


@triton.jit
def rounded_to(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """What `to_fp8` gives, but still in fp32."""
    size = tl.minimum(tl.abs(x), largest(FP8))
    # A sum with this power of two has its last bit where FP8 has.
    exponent = tl.maximum(bits(size) & _EXPONENT, (128 - FP8.exponent_bias) << 23)
    big = from_bits(exponent + ((23 - FP8.fp_mantissa_width) << 23))
    rounded = from_bits(bits(size + big - big) | (bits(x) >> 31 << 31))
    return tl.where(x == x, rounded, float("nan"))


@triton.jit
def to_fp8(x: tl.tensor, FP8: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, and saturates. NATIVE says that the GPU's own cast does just that.

    Elsewhere it rounds twice or overflows, so it is given values that it keeps as they are.
    """
    if not NATIVE:
        x = rounded_to(x, FP8)
    return x.to(FP8)


@triton.jit
def _reciprocal_of_power(power_bits: tl.tensor) -> tl.tensor:
    return from_bits(tl.maximum((254 << 23) - power_bits, _SMALLEST_POWER))


@triton.jit
def scale_for(amax: tl.tensor, rule: tl.tuple, POWER_OF_2: tl.constexpr) -> tl.tuple:
    """(scale, inverse). `rule` is (what amax becomes, the least amax, the scale on overflow)."""
    target, epsilon, ceiling = rule
    amax = tl.maximum(amax, epsilon)
    amax = tl.where((amax > 0) & (amax < float("inf")), amax, target)
    if POWER_OF_2:
        # Subtracting floats as integers gives the exponent of their quotient.
        difference = tl.minimum(bits(target) - bits(amax), 127 << 23)
        power = (difference + (127 << 23)) & _EXPONENT
        scale, inverse = from_bits(power), _reciprocal_of_power(power)
    else:
        scale = tl.div_rn(target, amax)
        scale = tl.where(scale < float("inf"), scale, ceiling)
        inverse = tl.div_rn(1.0, scale)
    return scale, inverse


@triton.jit
def mx_scale_for(amax: tl.tensor, FP8: tl.constexpr) -> tl.tuple:
    """(scale, the inverse as E8M0). That is rounded up, so that no value is clipped."""
    needed = bits(amax * tl.div_rn(1.0, largest(FP8)))
    power = tl.minimum(needed + 0x7FFFFF, _EXPONENT - 1) & _EXPONENT
    power = tl.where(needed > _SMALLEST_POWER, power, 0)
    return _reciprocal_of_power(power), (power >> 23).to(tl.uint8)


@triton.jit
def from_e8m0(byte: tl.tensor) -> tl.tensor:
    power = from_bits(tl.maximum(byte.to(tl.int32) << 23, _SMALLEST_POWER))
    return tl.where(byte == 255, float("nan"), power)


@triton.jit
def in_blocks(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // WIDTH, WIDTH)


@triton.jit
def times_blocks(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """`factors` has a column for each block along x's rows, and x's rows or only one."""
    return (in_blocks(x, x.shape[1] // factors.shape[1]) * factors[:, :, None]).reshape(x.shape)
