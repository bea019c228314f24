"""`quantize`, and what it returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from steadfuse.ops.multi_tensor import upload
from steadfuse.ops.quant import kinds, planned
from steadfuse.ops.quant.hardware import uses_fnuz
from steadfuse.ops.quant.recipes import ROLES, DelayedScaling, Recipe, require_recipe
from steadfuse.ops.quant.storage import Cast
from steadfuse.ops.softmax.checks import check_rows, not_a_tensor
from steadfuse.runtime.autograd import is_recorded


@dataclasses.dataclass(eq=False)
class Quantized:
    """A tensor in FP8, seen as a matrix [M, K]. What was not asked for is None.

    docs/quantization.md gives each shape.
    """

    shape: tuple[int, ...]  # Of the original
    dtype: torch.dtype  # Of the original
    block: str  # The values that share a scale: "tensor", "row", "1x128", "128x128" or "1x32"
    data: Tensor | None = None
    scales: Tensor | None = None  # A value is its data times its scale.
    columnwise_data: Tensor | None = None  # These two are the same of the transposed matrix.
    columnwise_scales: Tensor | None = None
    layout: str = "plain"  # Of the scales: "plain", "swizzled", or in a group "compact"
    amax: Tensor | None = None
    bias_gradient: Tensor | None = None
    splits: Tensor | None = None  # Each member's rows
    offsets: Tensor | None = None  # Each member's first row, and then their sum
    padded_offsets: Tensor | None = None  # The same, with each member padded to 128 rows

    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    def dequantize(self, dtype: torch.dtype | None = None, *, columnwise: bool = False) -> Tensor:
        """In the original's shape, and by default its dtype. From the rowwise usage if there is
        one, unless `columnwise`."""
        columnwise = columnwise or self.data is None
        data = self.columnwise_data if columnwise else self.data
        scales = self.columnwise_scales if columnwise else self.scales
        if data is None or scales is None:
            raise ValueError("there is no columnwise usage: quantize with columnwise=True")
        if self.layout == "compact":
            raise ValueError("compact scales must first go through swizzle_scales")
        rows, cols = self.matrix_shape()
        kind, swizzled = kinds.NAMES.index(self.block), self.layout == "swizzled"
        data = data if columnwise else data.reshape(rows, cols)
        values: Tensor = planned.dequantize(
            data, scales, self.splits, rows, kind, columnwise, swizzled, dtype or self.dtype
        )
        return values.view(self.shape)


def splits_on_device(splits: Any, rows: int, device: torch.device) -> Tensor | None:
    if splits is None or isinstance(splits, Tensor):
        return splits
    whole = (int, numpy.integer, torch.SymInt)
    if not isinstance(splits, (list, tuple)) or not all(isinstance(n, whole) for n in splits):
        raise TypeError(f"splits must be a tensor or a list of integers, got {splits!r}")
    if is_recorded():  # A test of their values would tie the graph to them.
        return torch.tensor(splits, device=device)
    if not splits or min(splits) < 0 or sum(splits) > rows:
        raise ValueError(f"splits must be row counts that add up to at most {rows}, got {splits}")
    return upload.vector(numpy.array(splits, dtype=numpy.int64), device)


def quantize(
    x: Tensor,
    recipe: Recipe,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    role: str = "input",
    swizzle: bool = False,
    bias_gradient: bool = False,
    amax: Tensor | None = None,
    splits: Tensor | Sequence[int] | None = None,
) -> Quantized:
    """fp8(x * scale), rounded to nearest even and saturated. Not differentiable.

    Args:
        x: [..., K] in float16, bfloat16 or float32, taken as a matrix [M, K].
        rowwise: Make the usage whose blocks run along K.
        columnwise: Make the usage whose blocks run along M, from the same read.
        role: "input", "weight" or "gradient", by which a recipe picks the format and the block.
        swizzle: Write MXFP8 scales as a GEMM reads them.
        bias_gradient: Also add up the columns of x.
        amax: For `DelayedScaling`, what to scale by: fp32 [1], or [G] in a group. Where it is
            None or 0, x is measured first.
        splits: The row counts of G members that lie one after another, and share no scale.
    """
    require_recipe(recipe)
    check_rows("x", x)
    if role not in ROLES:
        raise ValueError(f"role must be one of {', '.join(ROLES)}, got {role!r}")
    if not (rowwise or columnwise):
        raise ValueError("rowwise or columnwise must be True")
    cast = recipe.cast(ROLES.index(role), uses_fnuz(x.device))
    if swizzle:
        if cast.kind != kinds.MX:
            raise ValueError(f"swizzle is for MXFP8, got {recipe}")
        cast = Cast(cast.kind, cast.fp8, swizzle=True)
    if amax is not None:
        if not isinstance(recipe, DelayedScaling):
            raise ValueError(f"amax is for DelayedScaling, got {recipe}")
        if not isinstance(amax, Tensor):
            raise not_a_tensor("amax", amax)
        amax = amax.reshape(-1).contiguous()

    result = Quantized(tuple(x.shape), x.dtype, kinds.NAMES[cast.kind])
    rows, cols = result.matrix_shape()
    splits = splits_on_device(splits, rows, x.device)
    wanted = bool(rowwise), bool(columnwise), bool(bias_gradient)
    data, scales, turned, turned_scales, measured, sums, offsets = planned.quantize(
        x if x.dim() == 2 else x.reshape(rows, cols), splits, amax, wanted, cast
    )
    if cast.kind == kinds.TENSOR:
        result.amax = measured
    if rowwise:
        data = data if data.shape[1] == cols else data[:, :cols]
        result.data, result.scales = data if x.dim() == 2 else data.view(x.shape), scales
    if columnwise:
        whole = splits is not None or turned.shape[1] == rows
        result.columnwise_data = turned if whole else turned[:, :rows]
        result.columnwise_scales = turned_scales
    if swizzle:
        result.layout = "swizzled"
    if bias_gradient:
        result.bias_gradient = sums
    if splits is not None:
        counts, result.offsets, result.padded_offsets = offsets.unbind()
        result.splits = counts[:-1]
    return result
