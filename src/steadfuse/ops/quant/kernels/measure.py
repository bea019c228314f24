"""The steps before a cast whose scales span more than a tile: clear, measure, derive."""

import triton
import triton.language as tl

from steadfuse.ops.norm.kernels.terms import affine, statistics
from steadfuse.ops.quant.kernels.cast import amax_of, bits, infinity_as_nan, scale_for
from steadfuse.ops.quant.kernels.places import ROW, TENSOR, dealt, locate, scale_window, window


@triton.jit
def _normalised(
    x: tl.tensor, norm: tl.tuple, place: tl.tuple, RUN: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    mean, scale = statistics(norm[0], place[0], ROWS, RUN)
    return affine((x - mean) * scale, norm[1], place[2], ALIGN)


@triton.jit
def read(
    x: tl.tuple,
    norm: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    KEEP_OVERFLOW: tl.constexpr,
) -> tl.tensor:
    """A tile in fp32. With `norm`, which is (statistics, parameters), it is normalised.

    Triton spreads adjacent rows over threads. They are read in such an order that each thread gets
    a RUN of them instead, so that most steps of a maximum down a column stay in its registers.
    """
    pointers, inside = window(x, place[0], place[2], place[3], ROWS, COLS, DENSE, ALIGN, RUN)
    values = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        values = tl.where(inside, _normalised(values, norm, place, RUN, ALIGN), 0.0)
    values = dealt(values, ROWS // RUN)
    if KEEP_OVERFLOW:
        values = infinity_as_nan(values)
    return values


@triton.jit
def raise_to(ptr: tl.tensor, amax: tl.tensor, mask: tl.tensor) -> None:
    """Magnitudes are in the order of their bits, and a maximum is the same in any order."""
    tl.atomic_max(ptr.to(tl.pointer_type(tl.int32)), bits(amax), mask=mask, sem="relaxed")


@triton.jit
def any_unknown(given_ptr: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Whether one of these members was given no positive amax."""
    missing = tl.zeros((32,), tl.int32)
    for start in range(first, stop, 32):
        given = tl.load(given_ptr + tl.minimum(start + tl.arange(0, 32), stop - 1))
        missing |= tl.where(given > 0, 0, 1)
    return tl.max(missing) > 0


@triton.jit
def clear_kernel(jobs: tl.tuple, BLOCK: tl.constexpr) -> None:
    """A job is (pointer, size)."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(jobs)):
        tl.store(jobs[i][0] + at, 0, mask=at < jobs[i][1])


@triton.jit
def _measure_rows(x: tl.tensor, amax: tl.tuple, place: tl.tuple, COLUMNWISE: tl.constexpr) -> None:
    pointers, inside = scale_window(amax, place, x.shape[0], 1, 1, COLUMNWISE, ROW, False, 0)
    raise_to(pointers, amax_of(x, 1)[:, None], inside)


@triton.jit
def measure_kernel(
    x: tl.tuple,
    norm: tl.tuple,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    given_ptr: tl.tensor,
    table_ptr: tl.tensor,
    across: tl.tuple,
    n_tiles: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGN: tl.constexpr,
    KEEP_OVERFLOW: tl.constexpr,
) -> None:
    """Raises each usage's matrix of amaxes, unless one is given.

    It starts from the end, so that the cast finds its first tiles in L2.
    """
    stop = n_tiles
    if given_ptr is not None:  # Mostly all are, and then no tile need be looked up.
        stop = tl.where(any_unknown(given_ptr, rowwise[1] * 0, rowwise[1]), n_tiles, 0)
    for turn in range(tl.program_id(0), stop, tl.num_programs(0)):
        place = locate(n_tiles - 1 - turn, across, table_ptr, ROWS, COLS)
        unknown = True
        if given_ptr is not None:
            unknown = (tl.load(given_ptr + place[5]) > 0) == 0
        if unknown:
            values = read(x, norm, place, ROWS, COLS, RUN, DENSE, ALIGN, KEEP_OVERFLOW)
            if KIND == TENSOR:
                raise_to(rowwise[0] + place[5], amax_of(values, None), None)
            else:
                if rowwise is not None:
                    _measure_rows(values, rowwise, place, False)
                if columnwise is not None:
                    _measure_rows(tl.trans(values), columnwise, place, True)


@triton.jit
def derive_kernel(
    jobs: tl.tuple,
    given_ptr: tl.tensor,
    rule: tl.tuple,
    POWER_OF_2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A job is (amaxes, scales, inverses, size). A positive amax that is given wins."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(jobs)):
        inside = at < jobs[i][3]
        amax = tl.load(jobs[i][0] + at, mask=inside)
        if given_ptr is not None:
            given = tl.load(given_ptr + at, mask=inside)
            amax = tl.where(given > 0, given, amax)
        scale, inverse = scale_for(amax, rule, POWER_OF_2)
        tl.store(jobs[i][1] + at, scale, mask=inside)
        tl.store(jobs[i][2] + at, inverse, mask=inside)
