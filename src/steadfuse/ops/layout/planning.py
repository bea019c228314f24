"""The host side of `kernels`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from steadfuse.runtime.plan import (
    Plan,
    TensorMeta,
    cdiv,
    contiguous_strides,
    next_power_of_2,
    round_up,
)
from steadfuse.runtime.platform import INTERPRET, Gpu

Divisor = tuple[int, int, int]

VECTOR = 8  # Elements, which are at least 16 bytes in any float that is not FP8
_TILE = 4096
_FEWEST_ELEMENTS = 1 << 16  # Below this, a second launch costs more than scattered reads.


def divisor(d: int) -> Divisor:
    """(d, multiplier, shift), so that n // d == n * multiplier >> shift for every n below 2^31."""
    d = d or 1  # An empty tensor launches nothing.
    shift = 31 + (d - 1).bit_length()
    return d, cdiv(1 << shift, d), shift


def can_prefetch(gpu: Gpu) -> bool:
    return not INTERPRET and gpu.backend == "cuda" and int(gpu.arch) >= 90


def untransposed(plan: Plan, x: TensorMeta) -> TensorMeta:
    """x, or a copy with dense rows if x is dense along another dimension.

    Read along such rows, each element would fetch a 32-byte sector of its own.
    """
    if len(x.shape) < 2 or x.strides[-1] <= 1:
        return x
    shape = [n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True)]
    dense = next((d for d, n in enumerate(shape) if n > 1 and x.strides[d] == 1), None)
    if dense is None or shape[-1] == 1 or math.prod(x.shape) < _FEWEST_ELEMENTS:
        return x
    import steadfuse.ops.layout.kernels as kernels

    out = plan.scratch(shape, x.dtype)
    others = [d for d in range(len(shape) - 1) if d != dense]
    strides = [x.strides[d] for d in (*others, -1) if shape[d] > 1]
    align = math.gcd(16 // x.dtype.itemsize, shape[dense], shape[-1], *strides) if x.aligned else 1
    rows = min(64, next_power_of_2(shape[dense]))
    cols = _TILE // rows
    tiles = cdiv(shape[dense], rows), cdiv(shape[-1], cols)
    plan.launch(
        kernels.transpose_kernel,
        (math.prod(tiles) * math.prod(shape[d] for d in others),),
        out_ptr=out,
        x_ptr=x,
        tiles=tuple(map(divisor, tiles)),
        dims=tuple((divisor(shape[d]), x.strides[d], out.strides[d]) for d in others) or None,
        x_step=x.strides[-1],
        out_step=out.strides[dense],
        n_rows=shape[dense],
        n_cols=shape[-1],
        ALIGN=align,
        ROWS=rows,
        COLS=cols,
        num_warps=4,
    )
    kept = tuple(s if old else 0 for s, old in zip(out.strides, x.strides, strict=True))
    return out._replace(shape=x.shape, strides=kept)


def copy_rows(plan: Plan, pairs: Sequence[tuple[TensorMeta, TensorMeta]]) -> None:
    """One launch copies each (out, x) of up to four dimensions, padding rows to out's length."""
    pairs = [(out, x) for out, x in pairs if math.prod(out.shape)]
    if not pairs:
        return
    import steadfuse.ops.layout.kernels as kernels

    units = [n for out, x in pairs for n in (out.shape[-1], x.shape[-1], *x.strides[:-1])]
    align = math.gcd(16 // min(x.dtype.itemsize for _, x in pairs), *units)
    cols = min(256, next_power_of_2(max(out.shape[-1] for out, _ in pairs)))
    jobs, programs = [], 0
    for out, x in pairs:
        shape, strides = (1, 1, 1, *x.shape)[-4:], (0, 0, 0, *x.strides)[-4:]
        n_rows, across = math.prod(shape[:3]), cdiv(out.shape[-1], cols)
        first, programs = programs, programs + cdiv(n_rows, _TILE // cols) * across
        counts = (n_rows, divisor(shape[2]), divisor(shape[1]), divisor(across))
        widths = (shape[3] // align, out.shape[-1] // align)
        steps = tuple(stride // align for stride in strides[:3])
        step = () if strides[3] == 1 else strides[3:]
        jobs.append((first, programs, out, x, counts, widths, steps, *step))
    plan.launch(
        kernels.copy_rows_kernel,
        (programs,),
        jobs=tuple(jobs),
        ALIGN=align,
        ROWS=_TILE // cols,
        COLS=cols,
        num_warps=4,
    )


def outer_strides(x: TensorMeta) -> list[int]:
    """All but the last. Along a dimension of one, any stride will do."""
    return [s if n > 1 else 16 for n, s in zip(x.shape[:-1], x.strides, strict=False)]


def in_vectors(x: TensorMeta) -> bool:
    """Whether the rows of x can be read as 16-byte vectors and by the TMA."""
    strides = outer_strides(x)
    return alignment(x._replace(strides=(*strides, x.strides[-1]))) > 1 and all(strides)


def padded_scratch(plan: Plan, shape: Sequence[int], dtype: Any) -> TensorMeta:
    return plan.scratch((*shape[:-1], round_up(shape[-1], VECTOR)), dtype)


def vectorised(plan: Plan, *tensors: TensorMeta) -> list[TensorMeta]:
    """Each tensor where it lies, or a padded copy of it if that is not `in_vectors`."""
    usable = [x if in_vectors(x) else padded_scratch(plan, x.shape, x.dtype) for x in tensors]
    pairs = zip(usable, tensors, strict=True)
    copy_rows(plan, [(out, untransposed(plan, x)) for out, x in pairs if out is not x])
    return usable


def contiguous(plan: Plan, x: TensorMeta) -> TensorMeta:
    if x.strides == contiguous_strides(x.shape):
        return x
    copy = plan.scratch(x.shape, x.dtype)
    copy_rows(plan, [(copy, x)])
    return copy


def as_matrix(plan: Plan, x: TensorMeta) -> TensorMeta:
    """x, of up to four dimensions, with all but the last as one. A copy if no strides allow it."""
    x = untransposed(plan, x)
    dims = [(n, stride) for n, stride in zip(x.shape[:-1], x.strides, strict=False) if n != 1]
    if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(dims)):
        return as_matrix(plan, contiguous(plan, x))
    strides = (dims[-1][1] if dims else x.shape[-1], x.strides[-1])
    return x._replace(shape=(math.prod(x.shape[:-1]), x.shape[-1]), strides=strides)


def alignment(*matrices: TensorMeta | None) -> int:
    """VECTOR if every row of all can be moved as vectors, and otherwise 1."""
    whole = (
        x.aligned
        and x.strides[-1] == 1
        and math.gcd(VECTOR, x.shape[-1], *x.strides[:-1]) == VECTOR
        for x in matrices
        if x
    )
    return VECTOR if all(whole) else 1
