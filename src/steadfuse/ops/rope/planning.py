"""The launch of rotary embeddings."""

import math
from typing import Any

from steadfuse.ops.layout.planning import VECTOR, alignment, divisor, untransposed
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
    per_feature: bool,
    backward: bool,
) -> None:
    from steadfuse.ops.rope.kernels import rope_kernel

    x, cos, sin = (untransposed(plan, tensor) for tensor in (x, cos, sin))
    (*dims, width), (n_positions, n_pairs) = (1, *x.shape)[-4:], cos.shape[-2:]
    n_pairs //= 1 + per_feature
    pairs, rest, n_rows = next_power_of_2(n_pairs), width - 2 * n_pairs, math.prod(dims)
    rest = rest and next_power_of_2(rest)
    rows = max(1, TILE[0] // max(pairs, rest // 2))
    listing = starts and (starts.strides[0], starts.shape[0], (starts.shape[0] - 1).bit_length())
    plan.launch(
        rope_kernel,
        (cdiv(n_rows, rows),),
        out_ptr=plan.outputs[0],
        x=(x, (0, *x.strides)[-4:]),
        cos=_table(cos),
        sin=_table(sin),
        starts=starts and listing and (starts._replace(aligned=False), *listing),
        dims=tuple(map(divisor, dims[1:])),
        n_rows=n_rows,
        width=width,
        n_pairs=n_pairs,
        n_positions=n_positions,
        PER_FEATURE=per_feature,
        BACKWARD=backward,
        BATCH=batch,
        SEQUENCE=sequence,
        INTERLEAVED=interleaved,
        ROWS=rows,
        PAIRS=pairs,
        REST=rest,
        ALIGN=alignment(x, cos, sin) if n_pairs % VECTOR == 0 else 1,
        num_warps=TILE[1],
    )
