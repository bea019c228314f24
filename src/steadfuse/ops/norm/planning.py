"""The launches of the norms."""

from typing import Any

import torch

from steadfuse.ops.layout.planning import alignment, as_matrix, can_prefetch, vectorised
from steadfuse.ops.norm import tiles
from steadfuse.ops.norm.problem import FIELDS, Norm
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.planning import add_sums, clear, matrix, quantize
from steadfuse.ops.quant.storage import Cast
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv


def _parameters(plan: Plan, offset: Any, *vectors: TensorMeta | None) -> tuple[Any, ...]:
    """FSDP leaves parameters at any address, which should not slow the rows down."""

    def row(x: TensorMeta) -> tuple[Any, ...]:
        (x,) = vectorised(plan, x) if x.shape[0] % 8 == 0 else (x,)
        return x, 1, x.shape[0], 0, x.strides[0]

    return offset, *(row(x) if x else () for x in vectors)


def _columns(vectors: list[TensorMeta]) -> tuple[Any, ...]:
    return tuple(map(matrix, vectors))


def _forward(plan: Plan, norm: Norm, y: Any, results: list[TensorMeta], amax: Any) -> Any:
    """Returns the matrix that is normalised, and how."""
    from steadfuse.ops.norm.kernels.forward import norm_fwd_kernel

    inputs = [as_matrix(plan, x) for x in (norm.x, norm.residual) if x]
    total = norm.residual and as_matrix(plan, results[0])
    (rows, cols), stats = inputs[0].shape, _columns(results[1 : 3 if norm.centred else 2])
    parameters = _parameters(plan, norm.offset, norm.weight, norm.bias)
    tile, chunks = tiles.choose(tiles.FORWARD, cols)
    plan.launch(
        norm_fwd_kernel,
        (cdiv(rows, tile.rows),),
        x=tuple(map(matrix, inputs)),
        y=y and matrix(as_matrix(plan, y)),
        total=total and matrix(total),
        stats=stats,
        parameters=parameters,
        amax_ptr=amax,
        eps=norm.eps,
        ROWS=tile.rows,
        COLS=tile.cols,
        CHUNKS=chunks,
        LONG=cols > chunks * tile.cols,
        ALIGN=alignment(*inputs),
        num_warps=tile.warps,
    )
    return total or inputs[0], (stats, parameters)


def forward(plan: Plan, *args: Any) -> None:
    _forward(plan, Norm(*args), plan.outputs[0], plan.outputs[1:], None)


def cast_forward(plan: Plan, *args: Any) -> None:
    """The first kernel finds the statistics and y's amax, and the cast normalises as it reads."""
    columnwise, cast = args[FIELDS], Cast(*args[FIELDS + 1 :])
    amax = plan.outputs[4] if cast.kind == TENSOR else None
    if amax:
        clear(plan, [amax])
    x, norm = _forward(plan, Norm(*args[:FIELDS]), None, plan.outputs[7:], amax)
    quantize(plan, x, None, None, None, True, columnwise, False, *cast, norm=norm)


def backward(
    plan: Plan,
    dy: TensorMeta,
    d_total: Any,
    x: TensorMeta,
    weight: TensorMeta | None,
    scales: TensorMeta,
    means: TensorMeta | None,
    offset: Any,
    *_: Any,
) -> None:
    from steadfuse.ops.norm.kernels.backward import norm_bwd_kernel, norm_sums_kernel

    x, dy, d_total = (t and as_matrix(plan, t) for t in (x, dy, d_total))
    (rows, cols), stats = x.shape, [scales, means] if means else [scales]
    table = tiles.CENTRED_BACKWARD if means else tiles.BACKWARD
    (tile, chunks), align = tiles.choose(table, cols), alignment(x, dy, d_total)
    held = chunks * tile.cols
    shared = dict(x=matrix(x), dy=matrix(dy), stats=_columns(stats), COLS=tile.cols, ALIGN=align)
    shared |= dict(parameters=_parameters(plan, offset, weight, None), row_sums=None)
    if cols > held:
        shared["row_sums"] = _columns([plan.scratch((rows,), torch.float32) for _ in stats])
        plan.launch(norm_sums_kernel, (rows,), **shared, num_warps=tile.warps)

    programs = min(cdiv(rows, tile.rows), tile.resident * plan.gpu.multiprocessors)
    wanted = [out if out.dtype.is_floating_point else None for out in plan.outputs[1:]]
    d_weight, d_bias = (out and plan.scratch((programs, cols), torch.float32) for out in wanted)
    dense = align > 1 and cols <= held and all(t.strides[0] == cols for t in (x, dy, d_total) if t)
    plan.launch(
        norm_bwd_kernel,
        (programs, cdiv(cols, held)),
        d_total=d_total and matrix(d_total),
        dx=matrix(as_matrix(plan, plan.outputs[0])),
        d_weight=d_weight and matrix(d_weight),
        d_bias=d_bias and matrix(d_bias),
        ROWS=tile.rows,
        CHUNKS=chunks,
        AHEAD=tile.ahead if dense and can_prefetch(plan.gpu) else 0,
        num_warps=tile.warps,
        **shared,
    )
    for out, sums in zip(wanted, (d_weight, d_bias), strict=True):
        if out and sums:
            add_sums(plan, out, sums)
