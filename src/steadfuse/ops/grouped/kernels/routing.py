"""A stable counting sort of (token, choice) pairs by expert, and the moves to and from it.

For two experts and the index [[1, 0], [2, 1]], whose 2 is skipped:

    splits [1, 2]    tokens [0, 0, 1, 1]    rows [[1, 0], [-1, 2]]
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.places import window

EXPERTS = tl.constexpr(64)  # That are compared at a time


@triton.jit
def _read(x: tl.tuple, pairs: tl.tensor) -> tl.tensor:
    ptr, tokens, choices, token_stride, choice_stride = x
    token = (pairs // choices).to(tl.int64)
    at = token * token_stride + (pairs % choices).to(tl.int64) * choice_stride
    return tl.load(ptr + at, mask=token < tokens, other=0)


@triton.jit
def _keys(index: tl.tuple, pairs: tl.tensor, n_experts: tl.tensor) -> tl.tensor:
    """Skipped pairs count as one more expert's, and those past the end as nobody's."""
    keys = _read(index, pairs).to(tl.int64)
    keys = tl.where((keys >= 0) & (keys < n_experts), keys, n_experts).to(tl.int32)
    return tl.where(pairs < index[1] * index[2], keys, -1)


@triton.jit
def count_kernel(
    counts_ptr: tl.tensor, index: tl.tuple, n_experts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """`counts` is [experts + 1, blocks]."""
    block = tl.program_id(0)
    keys = _keys(index, block * BLOCK + tl.arange(0, BLOCK), n_experts)
    for first in range(0, n_experts + 1, EXPERTS):
        experts = first + tl.arange(0, EXPERTS)
        found = tl.sum((experts[:, None] == keys[None, :]).to(tl.int32), 1)
        at = experts.to(tl.int64) * tl.num_programs(0) + block
        tl.store(counts_ptr + at, found, mask=experts <= n_experts)


@triton.jit
def scan_kernel(
    counts_ptr: tl.tensor, splits_ptr: tl.tensor, n_blocks: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Turns each of an expert's counts into the sum of those before it."""
    expert = tl.program_id(0)
    counts_ptr += expert.to(tl.int64) * n_blocks
    total = 0
    for first in range(0, n_blocks, BLOCK):
        blocks = first + tl.arange(0, BLOCK)
        counts = tl.load(counts_ptr + blocks, mask=blocks < n_blocks, other=0)
        tl.store(counts_ptr + blocks, total + tl.cumsum(counts, 0) - counts, mask=blocks < n_blocks)
        total += tl.sum(counts)
    if expert < tl.num_programs(0) - 1:
        tl.store(splits_ptr + expert, total)


@triton.jit
def place_kernel(
    tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    index: tl.tuple,
    weights: tl.tuple,
    n_experts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block, within = tl.program_id(0), tl.arange(0, BLOCK)
    pairs = block * BLOCK + within
    keys = _keys(index, pairs, n_experts)
    real = keys >= 0
    rows = tl.load(counts_ptr + keys.to(tl.int64) * tl.num_programs(0) + block, mask=real, other=0)
    earlier = (keys[:, None] == keys[None, :]) & (within[None, :] < within[:, None])
    rows += tl.sum(earlier.to(tl.int32), 1)
    for first in range(0, n_experts, EXPERTS):
        experts = first + tl.arange(0, EXPERTS)
        splits = tl.load(splits_ptr + experts, mask=experts < n_experts, other=0)
        rows += tl.sum(tl.where(experts[None, :] < keys[:, None], splits[None, :], 0), 1)
    tl.store(rows_ptr + pairs, tl.where(keys < n_experts, rows, -1), mask=real)
    tl.store(tokens_ptr + rows, pairs // index[2], mask=real)
    tl.store(scales_ptr + rows, _read(weights, pairs), mask=real)


@triton.jit
def move_kernel(
    tokens: tl.tuple,
    sorted_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    across: tl.tensor,
    SPREAD: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Copies each token to its sorted rows, or adds those up in the order of its choices. Both
    matrices are contiguous."""
    first = (tl.program_id(0) // across).to(tl.int64) * ROWS
    column = (tl.program_id(0) % across).to(tl.int64) * COLS
    own, inside = window(tokens, first, column, ROWS, ROWS, COLS, 1, ALIGN)
    token, cols = first + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLS)[None, :]
    values = tl.load(own, mask=inside) if SPREAD else tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        rows = tl.load(rows_ptr + token * CHOICES + choice, mask=token < tokens[1], other=-1)
        pointers = sorted_ptr + rows.to(tl.int64) * (tokens[2] // ALIGN * ALIGN) + cols
        if SPREAD:
            tl.store(pointers, values, mask=inside & (rows >= 0))
        else:
            values += tl.load(pointers, mask=inside & (rows >= 0), other=0.0).to(tl.float32)
    if not SPREAD:
        tl.store(own, values, mask=inside)
