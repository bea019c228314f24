"""The launches that quantize, dequantize and swizzle."""

import math
from typing import Any

import torch

from steadfuse.ops.layout.planning import can_prefetch, divisor, untransposed
from steadfuse.ops.quant import storage, tiles
from steadfuse.ops.quant.hardware import casts_exactly, require_fp8
from steadfuse.ops.quant.kinds import BLOCK, CHUNK, ROW, TENSOR, WIDTHS
from steadfuse.ops.quant.storage import Cast
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv, next_power_of_2, round_up

_FLAT = 1024  # Elements for each program of an elementwise kernel


def matrix(x: TensorMeta, index: TensorMeta | None = None) -> tuple[Any, ...]:
    """As kernels take one. A vector is a column. `index` is dense, and picks x's rows."""
    if index is not None:
        return x, index.shape[0], *matrix(x)[2:], index
    return x, *(*x.shape, 1)[:2], *(*x.strides, 1)[:2]


def reading(x: TensorMeta) -> dict[str, Any]:
    dense = x.strides[1] == 1
    align = math.gcd(16 // x.dtype.itemsize, x.shape[1], x.strides[0]) if dense else 1
    # Two classes and no more, since a transposed usage's columns are the tokens.
    return dict(DENSE=1 if dense else None, ALIGN=align if align * x.dtype.itemsize == 16 else 1)


def _reading_in_runs(x: TensorMeta, tile: tiles.Tile) -> dict[str, Any]:
    """Runs suit only reads in vectors. Any other would get a layout that Triton 3.6 reduces
    wrongly."""
    args = reading(x)
    return args | dict(RUN=tile.run if x.aligned and args["ALIGN"] > 1 else 1)


def cover(rows: int, cols: int, tile: tiles.Tile) -> tuple[int, dict[str, Any]]:
    across = cdiv(cols, tile.cols)
    args = dict(across=divisor(across), ROWS=tile.rows, COLS=tile.cols, num_warps=tile.warps)
    return cdiv(rows, tile.rows) * across, args


def _ahead(plan: Plan, x: TensorMeta, tile: tiles.Tile, n_tiles: int) -> Any:
    dense = x.aligned and x.strides == (x.shape[1], 1)
    if not (tile.prefetch and dense and can_prefetch(plan.gpu)):
        return None
    size = math.prod(x.shape) * x.dtype.itemsize // 16 * 16
    return size, round_up(cdiv(size, n_tiles or 1), 16), tile.prefetch << 20


def clear(plan: Plan, buffers: list[TensorMeta]) -> None:
    from steadfuse.ops.quant.kernels.measure import clear_kernel

    jobs = tuple((buffer, math.prod(buffer.shape)) for buffer in buffers)
    plan.launch(clear_kernel, (cdiv(max(n for _, n in jobs), _FLAT),), jobs=jobs, BLOCK=_FLAT)


def splitting(splits: TensorMeta, rows: int) -> dict[str, Any]:
    """What `counts_of` takes."""
    (members,) = splits.shape
    unaligned = splits._replace(aligned=False)  # So that a slice is no reason to compile
    width = max(256, next_power_of_2(members))
    return dict(splits=(unaligned, splits.strides[0], members, rows), MEMBERS=width)


def group_table(
    plan: Plan, splits: TensorMeta | None, rows: int, offsets: TensorMeta | None = None
) -> TensorMeta | None:
    if splits is None:
        return None
    from steadfuse.ops.quant.kernels import groups

    (members,) = splits.shape
    chunks = storage.padded_rows(rows, members) // CHUNK
    table = plan.scratch((chunks, groups.FIELDS.value), torch.int32)
    plan.launch(
        groups.table_kernel,
        (members + 1,),
        table_ptr=table,
        offsets_ptr=offsets,
        n_chunks=chunks,
        **splitting(splits, rows),
    )
    return table


def measuring_programs(plan: Plan, n_tiles: int, given: bool) -> int:
    """With an amax given there is mostly nothing to do, which few programs find out sooner."""
    return min(n_tiles, 8 * plan.gpu.multiprocessors) if given else n_tiles


def derive(plan: Plan, triples: list[Any], given: Any, cast: Cast, source: torch.dtype) -> None:
    """From each (amaxes, scales, inverses), the last two. Within a cast, the division's slow path
    would double the registers."""
    from steadfuse.ops.quant.kernels.measure import derive_kernel

    jobs = tuple((*triple, math.prod(triple[0].shape)) for triple in triples)
    plan.launch(
        derive_kernel,
        (cdiv(max(job[3] for job in jobs), _FLAT),),
        jobs=jobs,
        given_ptr=given,
        rule=cast.rule(source),
        POWER_OF_2=cast.power_of_2,
        BLOCK=_FLAT,
    )


def _measure(
    plan: Plan, source: Any, norm: Any, table: Any, given: Any, inverses: list[Any], cast: Cast
) -> list[Any]:
    """Fills the `inverses` of each usage that has any, and returns their scales."""
    from steadfuse.ops.quant.kernels import measure

    x, rows, cols = source[:3]

    def twins() -> list[Any]:
        return [i and plan.scratch(i.shape, i.dtype, i.strides) for i in inverses]

    amaxes, scales = [plan.outputs[4], None] if cast.kind == TENSOR else twins(), twins()
    known = cast.kind == TENSOR and norm is not None
    if not known:
        clear(plan, [amax for amax in amaxes if amax])
    rows = table.shape[0] * CHUNK if table else rows
    n_tiles, walk = cover(rows, cols, tiles.MEASURES[cast.kind])
    plan.launch(
        measure.measure_kernel,
        (0 if known else measuring_programs(plan, n_tiles, given is not None),),
        x=source,
        norm=norm,
        rowwise=amaxes[0] and matrix(amaxes[0]),
        columnwise=amaxes[1] and matrix(amaxes[1]),
        given_ptr=given,
        table_ptr=table,
        n_tiles=n_tiles,
        KIND=cast.kind,
        KEEP_OVERFLOW=cast.keep_overflow,
        **walk,
        **_reading_in_runs(x, tiles.MEASURES[cast.kind]),
    )
    triples = zip(amaxes, scales, inverses, strict=True)
    derive(plan, [job for job in triples if job[0]], given, cast, x.dtype)
    return [scales[0], scales[0]] if cast.kind == TENSOR else scales


def quantize(
    plan: Plan,
    x: TensorMeta,
    splits: TensorMeta | None,
    given: TensorMeta | None,
    index: TensorMeta | None,
    rowwise: bool,
    columnwise: bool,
    bias_gradient: bool,
    *settings: Any,
    norm: Any = None,
) -> None:
    """Fills the plan's first outputs. `norm` is as the kernels' `read` takes it, and with it a
    tensor's amax is there already."""
    from steadfuse.ops.quant.kernels import quantize as kernels

    require_fp8(plan.gpu)
    cast, x = Cast(*settings), untransposed(plan, x)
    data, inverses, turned_data, turned_inverses, amax, bias_sums, offsets = plan.outputs[:7]
    source = matrix(x, index)
    table = group_table(plan, splits, source[1], offsets)

    # The tiles reach to the end of all padding, where they write zeros.
    ends = [data.shape] * rowwise + [turned_data.shape[::-1]] * columnwise
    unit = CHUNK if cast.swizzle else 1
    rows, cols = (round_up(max(sizes), unit) for sizes in zip(*ends, strict=True))
    rows = table.shape[0] * CHUNK if table else rows
    down = columnwise or bias_gradient
    kind, width, tile = cast.kind, WIDTHS.get(cast.kind, 1), tiles.CASTS[cast.kind, down]
    scales = [inverses, turned_inverses]
    if kind == ROW and not down and 0 < cols <= tiles.LONGEST_HELD_ROW:
        tile = tiles.held_rows(cols)
        kind, width = BLOCK, tile.cols
    elif kind in (TENSOR, ROW):
        measured = [i if i.dtype == torch.float32 else None for i in scales]
        scales = _measure(plan, source, norm, table, given, measured, cast)

    sums = (
        plan.scratch((cdiv(rows, tile.rows), x.shape[1]), torch.float32) if bias_gradient else None
    )
    n_tiles, walk = cover(rows, cols, tile)
    plan.launch(
        kernels.quantize_kernel,
        (n_tiles,),
        x=source,
        norm=norm,
        rowwise=(matrix(data), matrix(scales[0])) if rowwise else None,
        columnwise=(matrix(turned_data), matrix(scales[1])) if columnwise else None,
        sums=sums and matrix(sums),
        amax_ptr=given and amax,
        ahead=None if index else _ahead(plan, x, tile, n_tiles),
        table_ptr=table,
        rule=cast.rule(x.dtype),
        KIND=kind,
        WIDTH=width,
        POWER_OF_2=cast.power_of_2,
        SWIZZLED=cast.swizzle,
        NATIVE=casts_exactly(plan.gpu),
        KEEP_OVERFLOW=cast.keep_overflow,
        **walk,
        **_reading_in_runs(x, tile),
    )
    if sums:
        add_sums(plan, bias_sums, sums, splits and offsets, tile.rows)


def add_sums(
    plan: Plan,
    out: TensorMeta,
    sums: TensorMeta,
    offsets: Any = None,
    rows: int = 1,
    step: int = 128,
) -> None:
    """Adds up the rows of `sums`, `step` at a time. In a group, each stands for `rows` rows."""
    from steadfuse.ops.quant.kernels.quantize import add_sums_kernel

    cols = 4096 // step
    grid = (cdiv(sums.shape[1], cols), out.shape[0] if offsets else 1)
    args = dict(out_ptr=out, sums=matrix(sums), offsets_ptr=offsets)
    plan.launch(add_sums_kernel, grid, **args, ROWS=rows, STEP=step, COLS=cols)


def dequantize(
    plan: Plan,
    data: TensorMeta,
    scales: TensorMeta,
    splits: TensorMeta | None,
    rows: int,
    kind: int,
    columnwise: bool,
    swizzled: bool,
    dtype: torch.dtype,
) -> None:
    from steadfuse.ops.quant.kernels.quantize import dequantize_kernel

    require_fp8(plan.gpu)
    (out,) = plan.outputs
    table = group_table(plan, splits, rows)
    tile = tiles.CASTS[kind, columnwise]
    n_tiles, walk = cover(table.shape[0] * CHUNK if table else rows, out.shape[1], tile)
    plan.launch(
        dequantize_kernel,
        (n_tiles,),
        out=matrix(out),
        data=matrix(data),
        scales=matrix(scales),
        table_ptr=table,
        COLUMNWISE=columnwise,
        KIND=kind,
        WIDTH=WIDTHS.get(kind, 1),
        SWIZZLED=swizzled,
        OUT_ALIGN=reading(out)["ALIGN"],
        **walk,
        **reading(data),
    )


STRIP = 8  # Tiles that a program swizzles


def swizzle(
    plan: Plan,
    scales: TensorMeta,
    splits: TensorMeta | None,
    rows: int,
    out_rows: int,
    out_cols: int,
    columnwise: bool,
    compact: bool,
    inverse: bool,
) -> None:
    from steadfuse.ops.quant.kernels import swizzle as kernels

    (out,) = plan.outputs
    plain, tiled = (out, scales) if inverse else (scales, out)
    down, across = tiled.shape[0] // CHUNK, tiled.shape[1] // 4
    args = dict(plain=matrix(plain), tiles_ptr=tiled, TILES=STRIP, INVERSE=inverse)
    if splits is None:
        plan.launch(kernels.swizzle_kernel, (down * cdiv(across, STRIP),), across=across, **args)
        return
    if inverse:
        clear(plan, [out])
    plan.launch(
        kernels.swizzle_group_kernel,
        (across, down) if columnwise else (down, cdiv(across, STRIP)),
        size=tiled.shape,
        table_ptr=group_table(plan, splits, rows),
        COLUMNWISE=columnwise,
        COMPACT=compact,
        **args,
    )


def swizzle_list(plan: Plan, table: TensorMeta, size: int, programs: int, inverse: bool) -> None:
    from steadfuse.ops.quant.kernels.swizzle import swizzle_list_kernel

    args = dict(out_ptr=plan.outputs[0], table_ptr=table, n_matrices=table.shape[0])
    plan.launch(swizzle_list_kernel, (programs,), **args, TILES=STRIP, INVERSE=inverse)
