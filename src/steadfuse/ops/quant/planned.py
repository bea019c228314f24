"""The planned ops of quantization. None has a derivative."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.quant import checks, planning, reference
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.storage import CAST_SCHEMA, Cast
from steadfuse.runtime.plan import Output
from steadfuse.runtime.registry import OPS

_quantize = OPS.planned(
    "_quantize(Tensor x, Tensor? splits, Tensor? amax, Tensor? index, bool rowwise, "
    f"bool columnwise, bool bias_gradient, {CAST_SCHEMA}) -> ({', '.join(['Tensor'] * 7)})",
    outputs=checks.quantize,
    launches=planning.quantize,
    reference=reference.quantize,
    keyed=Cast._fields,
)
dequantize = OPS.planned(
    "_dequantize(Tensor data, Tensor scales, Tensor? splits, SymInt rows, int kind, "
    "bool columnwise, bool swizzled, ScalarType dtype) -> Tensor",
    outputs=checks.dequantize,
    launches=planning.dequantize,
    reference=reference.dequantize,
    keyed=["rows", "kind"],
)
swizzle = OPS.planned(
    "_swizzle(Tensor scales, Tensor? splits, SymInt rows, SymInt out_rows, SymInt out_cols, "
    "bool columnwise, bool compact, bool inverse) -> Tensor",
    outputs=checks.swizzle,
    launches=planning.swizzle,
    reference=reference.swizzle,
    keyed=["rows", "out_rows", "out_cols"],
)
swizzle_list = OPS.planned(
    "_swizzle_list(Tensor table, int size, int programs, bool inverse) -> Tensor",
    outputs=lambda table, size, *_: [Output((size,), torch.uint8)],
    launches=planning.swizzle_list,
    reference=None,
    keyed=["size", "programs"],
)


class Results(NamedTuple):
    """What was not asked for is an empty vector."""

    data: Tensor
    scales: Tensor
    columnwise_data: Tensor
    columnwise_scales: Tensor
    amax: Tensor
    sums: Tensor
    offsets: Tensor


def quantize(
    x: Tensor,
    splits: Any,
    amax: Any,
    wanted: tuple[bool, bool, bool],
    cast: Cast,
    index: Any = None,
) -> Results:
    """`wanted` is (rowwise, columnwise, the sums of the columns). `index` gathers x's rows."""
    return results_of(_quantize(x, splits, amax, index, *wanted, *cast), cast)


def results_of(outputs: Sequence[Tensor], cast: Cast) -> Results:
    data, scales, turned, turned_scales, *rest = outputs
    return Results(data, scales, turned, scales if cast.kind == TENSOR else turned_scales, *rest)
