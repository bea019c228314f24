"""Quantization in plain PyTorch. The kernels give the same bits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadfuse.ops.quant import checks, storage
from steadfuse.ops.quant.kinds import CHUNK, MX, ROW, SQUARE, TENSOR, WIDTHS
from steadfuse.ops.quant.storage import FORMATS, Cast
from steadfuse.runtime.plan import cdiv, round_up


def padded(x: Tensor, rows: int, cols: int) -> Tensor:
    result = x.new_zeros(rows, cols)  # PyTorch 2.8's pad refuses empty tensors.
    result[: x.shape[0], : x.shape[1]] = x
    return result


def _scale_for(amax: Tensor, rule: tuple[float, float, float], power_of_2: bool) -> Tensor:
    target, epsilon, ceiling = rule
    amax = amax.clamp(min=epsilon)
    # A number over a tensor would be taken as a product with its reciprocal.
    scale = (torch.full_like(amax, target) / amax).nan_to_num(posinf=ceiling)
    if power_of_2:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return scale.where((amax > 0) & amax.isfinite(), 1)


def _e8m0_for(amax: Tensor, largest: float) -> Tensor:
    needed = amax * (1 / largest)
    fraction, exponent = torch.frexp(needed)
    exponent = (exponent + 127 - (fraction == 0.5).int()).clamp(0, 254)
    return exponent.where(needed > 0, 0).where(needed.isfinite(), 254).to(torch.uint8)


def _power(exponent: Tensor) -> Tensor:
    return ((exponent.long() + 1023) << 52).view(torch.float64).float()


def _block(kind: int, shape: Any) -> tuple[int, int]:
    rows, cols = max(shape[0], 1), max(shape[1], 1)
    return rows if kind == TENSOR else WIDTHS[kind] if kind == SQUARE else 1, WIDTHS.get(kind, cols)


def _spread(scales: Tensor, kind: int, shape: Any) -> Tensor:
    """A scale for each value."""
    down, along = _block(kind, shape)
    return scales.repeat_interleave(down, 0).repeat_interleave(along, 1)[: shape[0], : shape[1]]


def _usage(x: Tensor, cast: Cast, source: torch.dtype, given: Tensor | None) -> tuple[Tensor, ...]:
    """Of one member: its values as bytes, its inverse scales, and their amaxes."""
    down, along = _block(cast.kind, x.shape)
    rows = 1 if cast.kind == TENSOR else cdiv(x.shape[0], down)
    cols = 1 if cast.kind <= ROW else cdiv(x.shape[1], along)
    sizes = padded(x.abs().where(~x.isnan(), 0), rows * down, cols * along)
    amax = sizes.reshape(rows, down, cols, along).amax((1, 3))
    largest = torch.finfo(FORMATS[cast.fp8]).max
    if cast.kind == MX:
        inverse = _e8m0_for(amax, largest)
        scale = _power(127 - inverse.int())
    else:
        used = amax if given is None else given.where(given > 0, amax)
        scale = _scale_for(used, cast.rule(source), cast.power_of_2)
        inverse = scale.reciprocal()
    values = (x * _spread(scale, cast.kind, x.shape)).clamp(-largest, largest)
    values = values.where(~values.isnan(), torch.nan)  # One NaN, without a sign
    return values.to(FORMATS[cast.fp8]).view(torch.uint8), inverse, amax


def counts_of(splits: Tensor, rows: int) -> list[int]:
    ends = splits.long().clamp(0, rows).cumsum(0).clamp(max=rows)
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def _chunks(counts: list[int], rows: int) -> list[int]:
    """Of each member, and then those that are left."""
    chunks = [cdiv(n, CHUNK) for n in counts]
    return [*chunks, storage.padded_rows(rows, len(counts)) // CHUNK - sum(chunks)]


def _swizzled(scales: Tensor, inverse: bool = False) -> Tensor:
    rows, cols = storage.swizzled_shape(*scales.shape)
    middle = (cols // 4, 32, 4) if inverse else (4, 32, cols // 4)
    tiles = padded(scales, rows, cols).reshape(rows // CHUNK, *middle, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, cols)


def _each_swizzled(scales: Tensor, chunks: list[int], inverse: bool = False) -> Tensor:
    """Columnwise scales, in which each member's columns are swizzled as a matrix of their own."""
    rows = round_up(scales.shape[0], CHUNK)
    if inverse:
        parts = scales.flatten().split([rows * 4 * n for n in chunks])
        pairs = zip(parts, chunks, strict=True)
        return torch.cat([_swizzled(part.view(rows, 4 * n), True) for part, n in pairs], 1)
    parts = scales.split([4 * n for n in chunks], 1)
    return torch.cat([_swizzled(part).flatten() for part in parts]).view(rows, scales.shape[1])


def _moved(x: Tensor, sizes: list[int], old: list[int], new: list[int], total: int) -> Tensor:
    """Runs of `sizes` rows, which start slots of `old` rows, in slots of `new` rows of zeros."""
    result, source, target = x.new_zeros(total, x.shape[1]), 0, 0
    for size, before, after in zip(sizes, old, new, strict=False):
        result[target : target + size] = x[source : source + size]
        source, target = source + before, target + after
    return result


def _group_usage(
    x: Tensor, counts: list[int], cast: Cast, source: torch.dtype, given: Any, columnwise: bool
) -> tuple[Tensor, ...]:
    rows, chunks = x.shape[0], _chunks(counts, x.shape[0])
    slots = [n * CHUNK for n in chunks]
    parts = _moved(x, counts, counts, slots, sum(slots)).split(slots)
    amaxes = [None] * len(parts) if given is None else [*given, None]
    usages = [
        _usage(part.T if columnwise else part, cast, source, amax)
        for part, amax in zip(parts, amaxes, strict=True)
    ]
    per_member = cast.kind == TENSOR or (cast.kind == ROW and columnwise)
    values = torch.cat([usage[0] for usage in usages], int(columnwise))
    kept = usages[:-1] if per_member else usages
    inverse, amax = (torch.cat([usage[i] for usage in kept], int(columnwise)) for i in (1, 2))
    if cast.swizzle:
        inverse = _each_swizzled(inverse, chunks) if columnwise else _swizzled(inverse)
    return values if columnwise else _moved(values, counts, slots, counts, rows), inverse, amax


def quantize(x: Tensor, splits: Any, given: Any, index: Any, *settings: Any) -> list[Any]:
    expected = checks.quantize(x, splits, given, index, *settings)
    x = x if index is None else x[index]
    rowwise, columnwise, bias_gradient = settings[:3]
    cast, wide = Cast(*settings[3:]), x.float()
    wide = wide.where(wide.isfinite(), torch.nan) if cast.keep_overflow else wide
    counts = [len(x)] if splits is None else counts_of(splits, len(x))
    results: list[Any] = [0] * len(expected)
    for turned in [False] * rowwise + [True] * columnwise:
        shape = expected[2 * turned].shape
        if splits is None:
            whole = padded(wide.T if turned else wide, *shape)
            values, inverse, amax = _usage(whole, cast, x.dtype, given)
            inverse = _swizzled(inverse) if cast.swizzle else inverse
        else:
            values, inverse, amax = _group_usage(wide, counts, cast, x.dtype, given, turned)
        results[2 * turned] = padded(values, *shape).view(FORMATS[cast.fp8])
        if cast.kind == TENSOR:
            results[1], results[4] = inverse.flatten(), amax.flatten()
        else:
            results[2 * turned + 1] = inverse
    if bias_gradient:
        sums = [part.sum(0) for part in wide[: sum(counts)].split(counts)]
        results[5] = sums[0] if splits is None else torch.stack(sums)
    if splits is not None:
        sizes = torch.tensor([[*counts, 0], [*(round_up(n, CHUNK) for n in counts), 0]])
        results[6] = torch.cat([sizes[:1], sizes.cumsum(1) - sizes])
    return results


def dequantize(
    data: Tensor,
    scales: Tensor,
    splits: Tensor | None,
    rows: int,
    kind: int,
    columnwise: bool,
    swizzled: bool,
    dtype: torch.dtype,
) -> Tensor:
    values = data.float()
    if splits is not None:
        counts = counts_of(splits, rows)
        chunks = _chunks(counts, rows)
        slots = [n * CHUNK for n in chunks]
        values = values if columnwise else _moved(values, counts, counts, slots, sum(slots))
    if swizzled:
        each = splits is not None and columnwise
        scales = _each_swizzled(scales, chunks, True) if each else _swizzled(scales, True)
    if kind == MX:
        scales = _power(scales.int() - 127).where(scales != 255, torch.nan)
    if splits is not None and (kind == TENSOR or (kind == ROW and columnwise)):
        repeats = torch.tensor(slots, device=data.device)
        scales = pad(torch.atleast_2d(scales), (0, 1)).repeat_interleave(repeats, 1)
        values = values * (scales if columnwise else scales.T)
    else:
        values = values * _spread(torch.atleast_2d(scales), kind, values.shape)
    values = values.T if columnwise else values
    return values if splits is None else _moved(values, counts, slots, counts, rows)


def swizzle(
    scales: Tensor,
    splits: Tensor | None,
    rows: int,
    out_rows: int,
    out_cols: int,
    columnwise: bool,
    compact: bool,
    inverse: bool,
) -> Tensor:
    if splits is None:
        return _swizzled(scales, inverse)[:out_rows, :out_cols]
    counts = counts_of(splits, rows)
    chunks, unit = _chunks(counts, rows), WIDTHS[MX] if columnwise else 1
    sizes, slots = [cdiv(n, unit) for n in counts], [n * CHUNK // unit for n in chunks]
    plain = sizes if compact else slots
    if not columnwise:
        if inverse:
            return _moved(_swizzled(scales, True), sizes, slots, plain, out_rows)[:, :out_cols]
        return _swizzled(_moved(scales, sizes, plain, slots, sum(slots)))
    if inverse:
        return _moved(_each_swizzled(scales, chunks, True).T, sizes, slots, plain, out_cols).T[
            :out_rows
        ]
    return _each_swizzled(_moved(scales.T, sizes, plain, slots, sum(slots)).T, chunks)
