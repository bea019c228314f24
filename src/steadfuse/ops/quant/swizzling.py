"""MXFP8 scales to and from the layout that a GEMM reads."""

import dataclasses
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from steadfuse.ops.multi_tensor import upload
from steadfuse.ops.quant import planned, storage
from steadfuse.ops.quant.kinds import CHUNK, MX, NAMES
from steadfuse.ops.quant.ops import Quantized
from steadfuse.ops.quant.planning import STRIP
from steadfuse.runtime.autograd import is_recorded
from steadfuse.runtime.plan import cdiv, round_up
from steadfuse.runtime.platform import INTERPRET

_FIELDS = ("scales", "columnwise_scales")


class _Job(NamedTuple):
    scales: Tensor  # As bytes
    shape: tuple[int, int]  # Of the result


def _bytes(scales: Any, name: str) -> Tensor:
    if not isinstance(scales, Tensor):
        raise TypeError(f"{name} must be a tensor or a Quantized, got {type(scales).__name__}")
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise TypeError(f"{name} must be uint8 or float8_e8m0fnu, got {scales.dtype}")
    if scales.dim() != 2:
        raise ValueError(f"{name} must be a matrix, got shape {list(scales.shape)}")
    return scales if scales.dtype == torch.uint8 else scales.view(torch.uint8)


def _job(scales: Any, name: str, real: tuple[int, int] | None, inverse: bool) -> _Job:
    """`real` is the shape of the plain scales without any padding, if it is known."""
    scales = _bytes(scales, name)
    rows, cols = scales.shape
    real = real or (rows, cols)
    padded = storage.swizzled_shape(*real)
    least = padded if inverse else real
    if not (least[0] <= rows <= padded[0] and least[1] <= cols <= padded[1]):
        wanted = f"{list(padded)}" if inverse else f"{list(real)}, or padded up to {list(padded)}"
        raise ValueError(f"{name} must have the shape {wanted}, got {[rows, cols]}")
    return (
        _Job(scales.contiguous(), real) if inverse else _Job(scales[: real[0], : real[1]], padded)
    )


def _run(jobs: list[_Job], inverse: bool) -> list[Tensor]:
    devices = {job.scales.device for job in jobs}
    if len(devices) > 1:
        raise ValueError(f"the scales must be on one device, got {sorted(map(str, devices))}")
    kernels = all(d.type == ("cpu" if INTERPRET else "cuda") for d in devices)
    if len(jobs) < 2 or not kernels or is_recorded():
        return [planned.swizzle(x, None, 0, *shape, False, False, inverse) for x, shape in jobs]
    words, programs, size = [], 0, 0
    for x, (rows, cols) in jobs:
        down, across = cdiv(rows, CHUNK), cdiv(cols, 4)
        plain = (rows, cols, cols, 1) if inverse else (*x.shape, *x.stride())
        words.append((programs, x.data_ptr(), size, across, *plain))
        programs, size = programs + down * cdiv(across, STRIP), size + round_up(rows * cols, 512)
    table = upload.vector(numpy.array(words, dtype=numpy.int64).ravel(), devices.pop())
    out = planned.swizzle_list(table.view(len(jobs), -1), size, programs, inverse)
    pairs = zip(jobs, words, strict=True)
    return [out.as_strided(shape, (shape[1], 1), row[2]) for (_, shape), row in pairs]


def _plain_shape(x: Quantized, columnwise: bool, compact: bool) -> tuple[int, int]:
    rows, cols = x.matrix_shape()
    members = None if x.splits is None else x.splits.shape[0]
    if compact and members is not None and columnwise:
        return cols, storage.compact_blocks(rows, members)
    usage = storage.usage_shape(rows, cols, None if compact else members, columnwise)
    down, blocks = storage.scales_output(MX, usage, members, columnwise, False).shape
    return down, blocks


def _group(x: Quantized, name: str, columnwise: bool, compact: bool, inverse: bool) -> Tensor:
    scales, real = getattr(x, _FIELDS[int(columnwise)]), _plain_shape(x, columnwise, compact)
    if inverse:
        scales = _job(scales, name, _plain_shape(x, columnwise, False), True).scales
        shape = real
    else:
        # Along the members' axis, the kernel reads only what the splits reach, if it is there.
        scales, axis = _bytes(scales, name), int(not columnwise)
        if not real[axis] <= scales.shape[axis] <= storage.swizzled_shape(*real)[axis]:
            raise ValueError(
                f"{name} must have {real[axis]} {'columns' if axis else 'rows'}, or those and "
                f"padding, got shape {list(scales.shape)}"
            )
        scales = scales.narrow(axis, 0, real[axis])
        shape = storage.swizzled_shape(*_plain_shape(x, columnwise, False))
    rows = x.matrix_shape()[0]
    return planned.swizzle(scales, x.splits, rows, *shape, columnwise, compact, inverse)  # type: ignore[no-any-return]


def _convert(given: Any, check: bool, layout: str) -> Any:
    inverse, many = layout != "swizzled", isinstance(given, (list, tuple))
    results = list(given) if many else [given]
    jobs: list[_Job] = []
    targets: list[tuple[int, str]] = []
    for i, x in enumerate(results):
        name = f"scales[{i}]" if many else "scales"
        if layout == "compact" and not (isinstance(x, Quantized) and x.splits is not None):
            raise ValueError(f"compact is for a group, which {name} is not")
        if not isinstance(x, Quantized):
            jobs.append(_job(x, name, None, inverse))
            targets.append((i, ""))
            continue
        if x.block != NAMES[MX]:
            raise ValueError(f"{name} must be in MXFP8, got a scale for each {x.block}")
        if (x.layout == "swizzled") != inverse:
            raise ValueError(f"{name} is {'not' if inverse else 'already'} swizzled")
        results[i] = dataclasses.replace(x, layout=layout)
        for columnwise, field in zip((False, True), _FIELDS, strict=True):
            if getattr(x, field) is None:
                continue
            if x.splits is None:
                real = _plain_shape(x, columnwise, False) if check else None
                jobs.append(_job(getattr(x, field), f"{name}.{field}", real, inverse))
                targets.append((i, field))
            else:
                compact = "compact" in (x.layout, layout)
                moved = _group(x, f"{name}.{field}", columnwise, compact, inverse)
                setattr(results[i], field, moved)
    for (i, field), moved in zip(targets, _run(jobs, inverse), strict=True):
        if field:
            setattr(results[i], field, moved)
        else:
            results[i] = moved.view(results[i].dtype)
    return results if many else results[0]


def swizzle_scales(scales: Any, *, check: bool = True) -> Any:
    """New scales, in tiles of 128 x 4 as cuBLAS reads them. Padding is written as zero.

    Args:
        scales: A matrix of E8M0 bytes, with a row for each row of values and any strides; or a
            `Quantized`, perhaps of a group; or a list of these, which takes one launch for all but
            its groups. The result has the same form.
        check: Whether a `Quantized`'s scales must fit its shape. If not, they are taken whole.
    """
    return _convert(scales, check, "swizzled")


def unswizzle_scales(scales: Any, *, check: bool = True, compact: bool = False) -> Any:
    """The inverse of `swizzle_scales`. A `Quantized` loses its padding, and a bare matrix keeps it.

    With `compact`, a group's members follow each other with no padding between them.
    """
    return _convert(scales, check, "compact" if compact else "plain")
