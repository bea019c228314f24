"""The planned op that casts the activation or its gradient as it makes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.layout.planning import can_prefetch, vectorised
from steadfuse.ops.quant import checks, planning
from steadfuse.ops.quant.checks import NOTHING
from steadfuse.ops.quant.hardware import casts_exactly, require_fp8
from steadfuse.ops.quant.kinds import CHUNK, TENSOR
from steadfuse.ops.quant.planned import Results
from steadfuse.ops.quant.planning import matrix
from steadfuse.ops.quant.reference import counts_of, quantize
from steadfuse.ops.quant.storage import CAST_SCHEMA, Cast
from steadfuse.ops.quant.tiles import Tile
from steadfuse.ops.swiglu import reference
from steadfuse.ops.swiglu.form import GATE, Gate
from steadfuse.runtime.plan import Output, Plan, cdiv, round_up
from steadfuse.runtime.registry import OPS

FORWARD = Tile(64, 64, 4)
BACKWARD = Tile(64, 64, 4, 4, 8)
PAIRED_BACKWARD = Tile(32, 64, 2, 4, 6)  # Where gate and up alternate
MEASURE = Tile(16, 128, 4)
_LONGEST_RUN = 32
_FIELDS = 4  # Of a target's outputs: data, scales, columnwise data, amax


class Job(NamedTuple):
    """Three tensors may be cast: z's gradient, up's if that is apart, and h. Each may have an amax
    to scale by. The cast is the gradients', and h's differs in its format."""

    z: Any
    up: Any = None
    dh: Any = None  # None in the forward pass
    row_scale: Any = None
    splits: Any = None
    z_amax: Any = None
    up_amax: Any = None
    h_amax: Any = None
    rowwise: bool = False  # The gradients' usages
    columnwise: bool = False
    h_rowwise: bool = False
    h_columnwise: bool = False
    h_fp8: int = 0
    need_bias: bool = False  # The sums of the columns of z's gradient
    need_scale: bool = False  # The row scale's gradient


_JOB = (
    "Tensor z, Tensor? up, Tensor? dh, Tensor? row_scale, Tensor? splits, Tensor? z_amax, "
    "Tensor? up_amax, Tensor? h_amax, bool rowwise, bool columnwise, bool h_rowwise, "
    "bool h_columnwise, int h_fp8, bool need_bias, bool need_scale"
)


def is_fused(cast: Cast, gate: Gate, features: int) -> bool:
    """Whether this op serves. With other scales, or odd sizes, a cast follows the activation."""
    return cast.kind == TENSOR and gate.run <= _LONGEST_RUN and features % 16 == 0 and features > 0


def _parsed(args: tuple[Any, ...]) -> tuple[Job, Gate, int, list[Any]]:
    """The last are the features, and each tensor's (columns, amax, usages, cast) or None."""
    first, second = len(Job._fields), len(Job._fields) + len(Gate._fields)
    job, gate, cast = Job(*args[:first]), Gate(*args[first:second]), Cast(*args[second:])
    width, usages = job.z.shape[1], (job.rowwise, job.columnwise)
    features, of_h = width // (2 if job.up is None else 1), (job.h_rowwise, job.h_columnwise)
    targets = [
        None if job.dh is None else (width, job.z_amax, usages, cast),
        None if job.dh is None or job.up is None else (width, job.up_amax, usages, cast),
        (features, job.h_amax, of_h, cast._replace(fp8=job.h_fp8)) if any(of_h) else None,
    ]
    return job, gate, features, targets


def _outputs(*args: Any) -> list[Output]:
    job, _, _, targets = _parsed(args)
    (rows, width), results = job.z.shape, []
    for target in targets:
        made = [NOTHING] * 5
        if target is not None:
            cols, amax, usages, cast = target
            x = Output((rows, cols), job.z.dtype)
            made = checks.quantize(x, job.splits, amax, None, *usages, False, *cast)
        results += [*made[:3], made[4]]
    return [
        *results,
        Output((job.splits.shape[0], width), torch.float32) if job.need_bias else NOTHING,
        Output((rows,), torch.float32) if job.need_scale else NOTHING,
    ]


def _parts(x: Any, halves: bool, axis: int = 1) -> list[Any]:
    """As the kernel takes them: x, or its two halves along `axis`."""
    if not halves:
        return [(matrix(x), 0)]
    shape = tuple(n // 2 if i == axis else n for i, n in enumerate(x.shape))
    return [(matrix(x._replace(shape=shape)), i * shape[axis] * x.strides[axis]) for i in (0, 1)]


def _ahead(plan: Plan, inputs: list[Any], features: int, tile: Tile) -> Any:
    if not (tile.prefetch and can_prefetch(plan.gpu)) or any(
        x.strides[0] != x.shape[1] for x in inputs
    ):
        return None
    widths = [x.shape[1] * x.dtype.itemsize for x in inputs]
    rows = cdiv(tile.prefetch << 20, sum(widths))
    pairs = zip(inputs, widths, strict=True)
    return tuple((x, x.shape[0] * n, features, n // features, rows * n) for x, n in pairs)


def _launches(plan: Plan, *args: Any) -> None:
    from steadfuse.ops.swiglu.kernels.cast import swiglu_cast_kernel

    require_fp8(plan.gpu)
    job, gate, features, wanted = _parsed(args)
    halves, (rows, width) = job.up is None and not gate.run, job.z.shape
    offsets = plan.scratch((3, job.splits.shape[0] + 1), torch.int64) if job.need_bias else None
    table = planning.group_table(plan, job.splits, rows, offsets)
    down = table.shape[0] * CHUNK if table else round_up(rows, 16)

    targets, derived = [], []
    for i, target in enumerate(wanted):
        if target is not None:
            (_, given, usages, cast), split = target, halves and i == 0
            data, inverses, turned, amax = plan.outputs[_FIELDS * i : _FIELDS * (i + 1)]
            scales = plan.scratch(amax.shape, amax.dtype)
            derived.append(([(amax, scales, inverses)], given, cast))
            pairs = zip((data, turned), (1, 0), usages, strict=True)
            parts = [
                _parts(x, split, axis) if used else [()] * (1 + split) for x, axis, used in pairs
            ]
            rest = (matrix(scales), amax, (given,) if given else ())
            targets += [(*pair, *rest) for pair in zip(*parts, strict=True)]

    dh, *z = (x and vectorised(plan, x)[0] for x in (job.dh, job.z, job.up))
    shared = dict(
        z=tuple(part for x in z if x for part in _parts(x, halves)),
        dh=dh and matrix(dh),
        row_scale=job.row_scale and matrix(job.row_scale),
        targets=tuple(targets),
        table_ptr=table,
        glu=(gate.alpha, gate.limit, gate.offset),
        PAIRED=gate.run or None,
        CLAMPED=gate.clamped,
        NATIVE=casts_exactly(plan.gpu),
    )

    def launch(tile: Tile, measure: bool, column_sums: Any, row_sums: Any) -> None:
        n_tiles, walk = planning.cover(down, features, tile)
        given = measure and all(given for _, given, _ in derived)
        plan.launch(
            swiglu_cast_kernel,
            (planning.measuring_programs(plan, n_tiles, given),),
            column_sums=column_sums and tuple(_parts(column_sums, halves)),
            row_sums=row_sums and (row_sums, rows, row_sums.shape[0], 1, rows),
            n_tiles=n_tiles,
            members=(job.splits.shape[0] if job.splits else 1) if given else None,
            ahead=_ahead(plan, [x for x in (dh, *z) if x], features, tile),
            MEASURE=measure,
            RUN=tile.run,
            **walk,
            **shared,
        )

    planning.clear(plan, [jobs[0][0] for jobs, _, _ in derived])
    launch(MEASURE, True, None, None)
    for jobs, given, cast in derived:
        planning.derive(plan, jobs, given, cast, job.z.dtype)
    tile = FORWARD if dh is None else PAIRED_BACKWARD if gate.run else BACKWARD
    column_sums = offsets and plan.scratch((down // tile.rows, width), torch.float32)
    row_sums = (
        plan.scratch((cdiv(features, tile.cols), rows), torch.float32) if job.need_scale else None
    )
    launch(tile, False, column_sums, row_sums)
    if column_sums:
        planning.add_sums(plan, plan.outputs[-2], column_sums, offsets, tile.rows, 16)
    if row_sums:
        planning.add_sums(plan, plan.outputs[-1], row_sums, step=8)


def _reference(*args: Any) -> list[Any]:
    job, gate, _, targets = _parsed(args)
    z = job.z.float() if job.up is None else reference.joined(job.z, job.up)
    scale = 1 if job.row_scale is None else job.row_scale.float()[:, None]
    h = reference.activation(z, gate)
    values: list[Any] = [None, None, h * scale]
    if job.dh is not None:
        dz = reference.gradient(job.dh.float() * scale, z, gate)
        values[:2] = (dz, None) if job.up is None else dz.tensor_split(2, 1)
    results: list[Any] = []
    sums: Any = 0
    for x, target in zip(values, targets, strict=True):
        made: Any = [0] * 6
        if target is not None:
            _, amax, usages, cast = target
            summed = job.need_bias and x is values[0]
            made = quantize(x, job.splits, amax, None, *usages, summed, *cast)
            sums = made[5] if summed else sums
        results += [*made[:3], made[4]]
    d_scale: Any = 0
    if job.need_scale:
        d_scale = (job.dh.float() * h).sum(1)
        d_scale[sum(counts_of(job.splits, len(z))) :] = 0
    return [*results, sums, d_scale]


_op = OPS.planned(
    f"_swiglu_quantize({_JOB}, {GATE}, {CAST_SCHEMA}) -> ({', '.join(['Tensor'] * 14)})",
    outputs=_outputs,
    launches=_launches,
    reference=_reference,
    keyed=["h_fp8", "run", *Cast._fields],
)


def _results(made: Any, i: int) -> Results:
    data, scales, turned, amax = made[_FIELDS * i : _FIELDS * (i + 1)]
    return Results(data, scales, turned, scales, amax, made[-2], made[-2])


def activation(
    z: tuple[Tensor, Any], rows: tuple[Any, Any], gate: Gate, cast: Cast, amax: Any
) -> Results:
    """Its rowwise usage. z is (gate, up) or (both, None), and `rows` (their scales, the splits)."""
    job = Job(*z, None, *rows, h_amax=amax, h_rowwise=True, h_fp8=cast.fp8)
    return _results(_op(*job, *gate, *cast), 2)


def gradients(job: Job, gate: Gate, cast: Cast) -> tuple[Results, Results, Results, Tensor]:
    """The casts of z's gradient with its sums, of up's and of h, and the row scale's gradient"""
    made = _op(*job, *gate, *cast)
    return _results(made, 0), _results(made, 1), _results(made, 2), made[-1]
