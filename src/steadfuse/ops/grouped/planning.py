"""The launches of grouped products."""

import math
from typing import Any

import torch

from steadfuse.ops.grouped import tiles
from steadfuse.ops.grouped.endings import GATED, GRADIENT, PLAIN
from steadfuse.ops.grouped.problem import Outer, Product, gated_arguments, is_transposed
from steadfuse.ops.grouped.tiles import OUTER, Tile
from steadfuse.ops.layout.planning import VECTOR, in_vectors, outer_strides, vectorised
from steadfuse.ops.quant.kinds import CHUNK, WIDTHS
from steadfuse.ops.quant.planning import add_sums, clear, matrix, splitting
from steadfuse.ops.swiglu.planning import pairing
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv, round_up

_ALL_ROWS = (1 << 30) - 1


def _ragged(x: TensorMeta) -> tuple[Any, ...]:
    return (matrix(x._replace(strides=(*outer_strides(x), x.strides[1]))),)


def _stack(x: TensorMeta) -> tuple[Any, ...]:
    member_stride, row_stride = outer_strides(x)
    return (x, *x.shape[1:], row_stride, x.strides[2]), x.shape[0], member_stride


def _transposed(x: TensorMeta) -> TensorMeta:
    (g, m, n), (s, t, u) = x.shape, x.strides
    return x._replace(shape=(g, n, m), strides=(s, u, t))


def _schedule(
    plan: Plan, splits: TensorMeta, rows: int, tile: Tile, across: int, outer: Any = None
) -> tuple[TensorMeta, tuple[int, int]]:
    """The table, and the grid that works through it."""
    from steadfuse.ops.grouped.kernels import schedule

    (members,) = splits.shape
    down = members * outer[0] if outer else min(rows, rows // tile.rows + members)
    table = plan.scratch((down * across + 1, schedule.FIELDS.value), torch.int32)
    args = dict(table_ptr=table, rows=tile.rows, across=across, band=tiles.BAND, outer=outer)
    helpers = min(cdiv(down * across + 1, 2048), cdiv(1024, members))  # One member may have all.
    plan.launch(schedule.schedule_kernel, (members, helpers), **args, **splitting(splits, rows))
    programs = min(down * across, tile.resident * plan.gpu.multiprocessors)
    return table, (programs, tile.waves if down * across > 4 * programs else 1)


def _tiling(
    plan: Plan, tile: Tile, width: int, read: list[TensorMeta], written: list[TensorMeta]
) -> dict[str, Any]:
    """What both kernels take. `width` is that of the blocks that have scales."""
    itemsize, aligned = read[0].dtype.itemsize, all(map(in_vectors, written))
    tma = tiles.is_tuned(plan.gpu, itemsize) and all(math.prod(x.shape) for x in read + written)
    return dict(
        WIDTH=width,
        ROWS=tile.rows,
        COLS=tile.cols,
        STEP=width if width > 1 else tile.step,
        PIECE=tile.piece,
        TMA=tma,
        TMA_STORE=tma and aligned and tile.tma_store,
        VECTOR=max(VECTOR, 16 // itemsize),
        ALIGN=VECTOR if aligned else 1,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _work(scales: Any, kind: int, narrow: bool, few: bool, side: int) -> str:
    if scales is not None:
        return "blocks" if kind in WIDTHS else "narrow" if narrow else "promoted"
    return "thin" if side <= tiles.THIN else "few" if few else "many"


def _is_narrow(p: Product) -> bool:
    return not p.backward or p.k <= tiles.NARROW_TERMS


def _tile(plan: Plan, p: Product, ending: int) -> Any:
    few = p.rows() <= tiles.FEW * p.splits.shape[0]
    work = _work(p.x_scales, p.x_kind, _is_narrow(p), few, p.n)
    return tiles.choose(ending, work, plan.gpu, p.x.dtype.itemsize)


def _operands(plan: Plan, p: Product) -> tuple[list[TensorMeta], dict[str, Any]]:
    """The two tensors that a product reads, and the kernel's arguments for it."""
    x, weight, scales, transposed = p.x, p.weight, None, False
    if p.x_scales is None:
        transposed = is_transposed(weight.strides)
        x, weight = vectorised(plan, x, _transposed(weight) if transposed else weight)
    else:
        padded = round_up(p.k if p.columnwise else p.n, CHUNK)
        strides = (padded if p.columnwise else p.n * weight.strides[0], *weight.strides)
        weight = weight._replace(shape=(p.splits.shape[0], p.n, x.shape[1]), strides=strides)
        scales = (matrix(p.x_scales), matrix(p.weight_scales), padded)
    return [x, weight], dict(
        x=_ragged(x),
        weight=_stack(weight),
        scales=scales,
        bias=p.bias and _ragged(*vectorised(plan, p.bias)),
        TRANSPOSED=transposed,
        X_KIND=p.x_kind,
        W_KIND=p.weight_kind,
        COLUMNWISE=p.columnwise,
        NARROW=p.x_scales is None or _is_narrow(p),
    )


_UNUSED: dict[str, Any] = {
    **dict.fromkeys(["x", "weight", "scales", "bias", "z", "h", "sums", "glu", "RUN"]),
    **dict.fromkeys(["CLAMPED", "ZERO_REST", "TRANSPOSED", "COLUMNWISE", "NARROW"], False),
    **dict.fromkeys(["run", "X_KIND", "W_KIND"], 0),
}


def _launch_rows(
    plan: Plan, p: Product, tile: Tile, cols: int, written: list[TensorMeta], **args: Any
) -> None:
    """With the product, unless the tile has no step."""
    from steadfuse.ops.grouped.kernels.rows import rows_kernel

    read, operands = _operands(plan, p) if tile.step else (written, {})
    width = WIDTHS.get(p.x_kind, 1) if tile.step else 1
    table, grid = _schedule(plan, p.splits, p.rows(), tile, cdiv(cols, tile.cols))
    args = _UNUSED | operands | _tiling(plan, tile, width, read, written) | args
    args |= dict(row_scale=p.row_scale and (matrix(p.row_scale),), FLATTEN=tile.flatten)
    plan.launch(rows_kernel, grid, table_ptr=table, depth=p.k, **args)


def _plain(plan: Plan, p: Product, out: TensorMeta, zero_rest: bool = False) -> None:
    tile, args = _tile(plan, p, PLAIN), dict(out=_ragged(out), ZERO_REST=zero_rest)
    _launch_rows(plan, p, _fitted(tile, out.dtype), p.n, [out], ENDING=PLAIN, **args)


def _fitted(tile: Tile, dtype: torch.dtype, columns: int = 1) -> Tile:
    """A piece passes through shared memory, of which 16 KiB are left. Each of its features stands
    for so many `columns`."""
    return tile._replace(
        piece=min(tile.piece, (16 << 10) // (tile.rows * columns * dtype.itemsize))
    )


def product(plan: Plan, *args: Any) -> None:
    _plain(plan, Product(*args[:-1]), plan.outputs[0], args[-1])


def _gated_tile(plan: Plan, p: Product, paired_run: int | None) -> Tile:
    tile, features = _tile(plan, p, GATED), p.n // 2
    if tile is None or not features or features % VECTOR:
        return tiles.ALONE
    tile = _fitted(tile, p.dtype, 2 if paired_run else 1)
    if paired_run:
        return tile if paired_run <= tile.piece else tiles.ALONE
    # Runs that lie apart are read by the TMA, as rows of the weight.
    return tiles.ALONE if is_transposed(p.weight.strides) or not p.rows() * p.k else tile


def gated(plan: Plan, *args: Any) -> None:
    p, gate, (keep_z,) = gated_arguments(args)
    h, z = plan.outputs
    ending = pairing(gate, h.shape[1]) | dict(ENDING=GATED)
    tile = _gated_tile(plan, p, ending["RUN"])
    if not tile.step:
        z = z if keep_z else plan.scratch((p.rows(), p.n), p.dtype)
        _plain(plan, p._replace(row_scale=None), z)
    if keep_z or not tile.step:
        ending["z"] = _ragged(z)
    _launch_rows(plan, p, tile, h.shape[1], [h], out=_ragged(h), **ending)


def gate_gradient(plan: Plan, *args: Any) -> None:
    p, gate, (z, need_h, need_scale) = gated_arguments(args)
    dz, h, d_scale = plan.outputs
    tile = tiles.ALONE  # Fused, it is slower on Hopper.
    ending = pairing(gate, p.n) | dict(ENDING=GRADIENT)
    dh = plan.scratch((p.rows(), p.n), p.dtype)
    _plain(plan, p._replace(row_scale=None), dh)
    if need_h:
        ending["h"] = _ragged(h)
    sums = plan.scratch((cdiv(p.n, tile.cols), p.rows()), torch.float32) if need_scale else None
    if sums:
        clear(plan, [sums])
        ending["sums"] = matrix(sums)
    _launch_rows(plan, p, tile, p.n, [dh], x=_ragged(dh), out=_ragged(dz), z=_ragged(z), **ending)
    if sums:
        add_sums(plan, d_scale, sums, step=8)


def _outer(plan: Plan, p: Outer, out: TensorMeta, add: bool) -> None:
    from steadfuse.ops.grouped.kernels.outer import outer_kernel

    if is_transposed(out.strides) and out.shape[1] > 1:
        p, out = (
            Outer(p.b, p.b_scales, p.b_kind, p.a, p.a_scales, p.a_kind, p.splits, p.rows),
            _transposed(out),
        )
    lengths = {True: (0, _ALL_ROWS)}  # Of the members, by whether their sums may be narrow
    if p.a_scales is None:
        read, scales = vectorised(plan, p.a, p.b), None
        a, b = map(_ragged, read)
    else:
        read, scales = [p.a, p.b], (matrix(p.a_scales), matrix(p.b_scales))
        a, b = ((matrix(x), 1, 16) for x in read)
        if p.a_kind not in WIDTHS and p.rows > tiles.NARROW_TERMS:
            lengths = {False: (tiles.NARROW_TERMS + 1, _ALL_ROWS), True: (0, tiles.NARROW_TERMS)}
    members, m, n = out.shape
    few = p.rows <= tiles.FEW * members
    for narrow, bounds in lengths.items():
        work = _work(scales, p.a_kind, narrow, few, m)
        tile: Any = tiles.choose(OUTER, work, plan.gpu, p.a.dtype.itemsize)
        tile = _fitted(tile, out.dtype)
        outer = (cdiv(m, tile.rows), *bounds)
        table, grid = _schedule(plan, p.splits, p.rows, tile, cdiv(n, tile.cols), outer)
        plan.launch(
            outer_kernel,
            grid,
            a=a,
            b=b,
            scales=scales,
            out=_stack(out),
            table_ptr=table,
            ADD=add,
            A_KIND=p.a_kind,
            B_KIND=p.b_kind,
            NARROW=narrow,
            **_tiling(plan, tile, WIDTHS.get(p.a_kind, 1), read, [out]),
        )


def outer(plan: Plan, *args: Any) -> None:
    _outer(plan, Outer(*args[:-2]), plan.outputs[0], False)


def outer_into(plan: Plan, *args: Any) -> None:
    _outer(plan, Outer(*args[:-2]), *args[-2:])
