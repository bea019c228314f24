"""What a norm applies to a tile, in its own kernels and within a cast.

*Statistics* are (scales,) for RMSNorm and (scales, means) for LayerNorm, each a column with an
entry for each row. *Parameters* are (offset, weight, bias). The last two are rows, or () if absent.
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.places import load_tile, window


@triton.jit
def statistics(stats: tl.tuple, row: tl.tensor, ROWS: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """(mean, scale)"""
    values: tl.tuple = ()
    for i in tl.static_range(len(stats)):
        pointers, inside = window(stats[i], row, row * 0, ROWS, ROWS, 1, 0, 1, RUN)
        values += (tl.load(pointers, mask=inside, other=0.0),)
    if len(stats) == 1:
        values += (0.0,)
    return values[1], values[0]


@triton.jit
def weighted(
    x: tl.tensor, parameters: tl.tuple, column: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    if len(parameters[1]) > 0:
        weight = load_tile(parameters[1], (0, column), 1, x.shape[1], ALIGN)
        x *= weight.to(tl.float32) + parameters[0]
    return x


@triton.jit
def affine(x: tl.tensor, parameters: tl.tuple, column: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    x = weighted(x, parameters, column, ALIGN)
    if len(parameters[2]) > 0:
        x += load_tile(parameters[2], (0, column), 1, x.shape[1], ALIGN).to(tl.float32)
    return x
