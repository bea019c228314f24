"""The launch of rotary embeddings."""

import math
from typing import Any

from steadfuse.ops.layout.planning import alignment, divisor, untransposed
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv, next_power_of_2

TILE = (1024, 4)  # Pairs, warps


def _table(x: TensorMeta) -> tuple[Any, ...]:
    shared = len(x.shape) == 2 or x.shape[0] == 1
    return x, (0 if shared else x.strides[0], *x.strides[-2:])


def rope(
    plan: Plan,
    x: TensorMeta,
    cos: TensorMeta,
    sin: TensorMeta,
    starts: TensorMeta | None,
    batch: int,
    sequence: int,
    interleaved: bool,
    sign: Any,
) -> None:
    from steadfuse.ops.rope.kernels import rope_kernel

    x = untransposed(plan, x)
    (*dims, width), (n_positions, n_pairs) = (1, *x.shape)[-4:], cos.shape[-2:]
    pairs, rest, n_rows = next_power_of_2(n_pairs), width - 2 * n_pairs, math.prod(dims)
    rest = rest and next_power_of_2(rest)
    rows = max(1, TILE[0] // max(pairs, rest // 2))
    listing = starts and (starts.strides[0], starts.shape[0], (starts.shape[0] - 1).bit_length())
    plan.launch(
        rope_kernel,
        (cdiv(n_rows, rows),),
        out_ptr=plan.outputs[0],
        x_ptr=x,
        cos=_table(cos),
        sin=_table(sin),
        starts=starts and listing and (starts._replace(aligned=False), *listing),
        strides=(0, *x.strides)[-4:],
        dims=tuple(map(divisor, dims[1:])),
        n_rows=n_rows,
        width=width,
        n_pairs=n_pairs,
        n_positions=n_positions,
        sign=sign,
        BATCH=batch,
        SEQUENCE=sequence,
        INTERLEAVED=interleaved,
        ROWS=rows,
        PAIRS=pairs,
        REST=rest,
        ALIGN=alignment(x, cos, sin),
        num_warps=TILE[1],
    )
