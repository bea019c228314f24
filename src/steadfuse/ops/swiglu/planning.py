"""The launches of the gated activation."""

from typing import Any

from steadfuse.ops.layout.planning import alignment, as_matrix, divisor
from steadfuse.ops.quant.planning import matrix
from steadfuse.ops.swiglu.form import Gate
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv

_LONGEST_PAIRED_RUN = 64  # Longer runs of gate and up are read as two blocks.
TILE = (8, 256, 8)  # Rows, features, warps


def pairing(gate: Gate, features: int) -> dict[str, Any]:
    """What a kernel takes for `kernels/gate.py`."""
    args = dict(glu=(gate.alpha, gate.limit, gate.offset), CLAMPED=gate.clamped)
    paired = 0 < gate.run <= _LONGEST_PAIRED_RUN
    return args | dict(run=gate.run or features, RUN=gate.run if paired else None)


def _launch(plan: Plan, z: list[Any], dh: Any, h: Any, dz: list[TensorMeta], gate: Gate) -> None:
    from steadfuse.ops.swiglu.kernels.alone import swiglu_kernel

    z, dz = ([as_matrix(plan, x) for x in xs if x] for xs in (z, dz))
    dh, h = (x and as_matrix(plan, x) for x in (dh, h))
    n_rows, features = (dh or h).shape
    (rows, cols, warps), args = TILE, pairing(gate, features)
    if gate.run and not args["RUN"]:
        cols = min(cols, gate.run)
    across = cdiv(features, cols)
    plan.launch(
        swiglu_kernel,
        (cdiv(n_rows, rows) * across,),
        z=tuple(map(matrix, z)),
        dh=dh and matrix(dh),
        h=h and matrix(h),
        dz=tuple(map(matrix, dz)) or None,
        across=divisor(across),
        ROWS=rows,
        COLS=cols,
        ALIGN=alignment(dh, h, *z),
        num_warps=warps,
        **args,
    )


def forward(plan: Plan, z: TensorMeta, up: TensorMeta | None, *gate: Any) -> None:
    _launch(plan, [z, up], None, plan.outputs[0], [], Gate(*gate))


def backward(
    plan: Plan, dh: TensorMeta, z: TensorMeta, up: TensorMeta | None, need_h: bool, *gate: Any
) -> None:
    h = plan.outputs[2] if need_h else None
    _launch(plan, [z, up], dh, h, plan.outputs[: 2 if up else 1], Gate(*gate))
