"""FP8 and MXFP8: recipes, casts and the layouts of scales. See docs/quantization.md."""

from steadfuse.ops.linear.ops import CastInput
from steadfuse.ops.quant.ops import Quantized, quantize
from steadfuse.ops.quant.recipes import MXFP8, BlockScaling, CurrentScaling, DelayedScaling, Recipe
from steadfuse.ops.quant.swizzling import swizzle_scales, unswizzle_scales

__all__ = [
    "MXFP8",
    "BlockScaling",
    "CastInput",
    "CurrentScaling",
    "DelayedScaling",
    "Quantized",
    "Recipe",
    "quantize",
    "swizzle_scales",
    "unswizzle_scales",
]
