"""What the first backward kernel leaves for the others: three numbers for each query.

They are its delta, and its shift and gain as `scores.probabilities` takes them. `saved` is
(pointer, a plane's length in sixteens), for [batch, heads, 3 planes, length]. Each sequence starts
at a multiple of 16 and is filled to one, so that they are read as vectors.
"""

import triton
import triton.language as tl


@triton.jit
def _address(saved: tl.tuple, matrix: tl.tensor, slot: tl.tensor, rows: tl.tensor) -> tl.tuple:
    plane = saved[1].to(tl.int64) * 16
    return saved[0] + (matrix * 3 * plane + slot.to(tl.int64) * 16) + rows, plane


@triton.jit
def store(
    saved: tl.tuple,
    matrix: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    values: tl.tuple,
    PLAIN: tl.constexpr,
) -> None:
    ptr, plane = _address(saved, matrix, slot, rows)
    for i in tl.static_range(2 if PLAIN else 3):
        tl.store(ptr + i * plane, values[i], mask=rows < (queries + 15) // 16 * 16)


@triton.jit
def load(
    saved: tl.tuple,
    matrix: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    PLAIN: tl.constexpr,
) -> tl.tuple:
    ptr, plane = _address(saved, matrix, slot, rows)
    filled = rows < (queries + 15) // 16 * 16
    delta = tl.load(ptr, mask=filled, other=0.0)
    shift = tl.load(ptr + plane, mask=filled, other=0.0)
    return delta, shift, shift if PLAIN else tl.load(ptr + 2 * plane, mask=filled, other=0.0)


@triton.jit
def stream(
    saved: tl.tuple,
    batch: tl.tensor,
    heads: tl.tensor,
    slot: tl.tensor,
    queries: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor_descriptor:
    """A batch entry's planes for the TMA, which spares each thread 16 copies in every step."""
    ptr, plane = _address(saved, batch * heads, slot, 0)
    return tl.make_tensor_descriptor(
        ptr, [3 * heads, tl.maximum(queries, 1)], [plane, 1], [1, STEP]
    )


@triton.jit
def fetch(
    planes: tl.tensor_descriptor, head: tl.tensor, first: tl.tensor, PLAIN: tl.constexpr
) -> tl.tuple:
    STEP: tl.constexpr = planes.block_shape[1]
    delta = planes.load([3 * head, first]).reshape(STEP)
    shift = planes.load([3 * head + 1, first]).reshape(STEP)
    return delta, shift, shift if PLAIN else planes.load([3 * head + 2, first]).reshape(STEP)
