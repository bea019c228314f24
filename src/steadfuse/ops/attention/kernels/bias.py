"""The bias's gradient: dS worked out again, and summed over whatever the bias broadcasts along."""

import triton
import triton.language as tl

from steadfuse.ops.attention.kernels import operands, saved, schedule, scores
from steadfuse.ops.attention.kernels.band import bounds, within


@triton.jit
def attention_dbias_kernel(
    dbias_ptr: tl.tensor,
    rows_saved: tl.tuple,
    dout: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    terms: tl.tuple,
    dropout: tl.tuple,
    q_side: tl.tuple,
    kv_side: tl.tuple,
    count: tl.tensor,
    grid: tl.tuple,
    whole: tl.tuple,
    sizes: tl.tuple,
    group: tl.tuple,
    band: tl.tuple,
    D_QK: tl.constexpr,
    D_V: tl.constexpr,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    PACKED: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
) -> None:
    """`whole` counts batch entries, heads, and tiles of queries and keys. `grid` counts the
    programs along each, which step through it together.

    Tiles ignore where sequences begin, so each row has a span of its own.
    """
    rest, col_tile = tl.program_id(0) // grid[3], tl.program_id(0) % grid[3]
    matrix, row_tile = rest // grid[2], rest % grid[2]
    total = tl.zeros((TILE, TILE), tl.float32)
    for batch_index in range(matrix // grid[1], whole[0], grid[0]):
        batch, zero = tl.cast(batch_index, tl.int32), matrix * 0
        for row_index in range(row_tile, whole[2], grid[2]):
            row = tl.cast(row_index, tl.int32) * TILE
            rows = row + tl.arange(0, TILE)
            if PACKED:
                n, _ = schedule.owner(q_side, rows, count, 1, 0)
            else:
                n = tl.zeros_like(rows) + batch
            q_start, queries, _ = schedule.extent(q_side, n, count, PACKED)
            k_start, keys, _ = schedule.extent(kv_side, n, count, PACKED)
            queries = tl.where(rows >= q_start, queries, 0)  # Only if cu_seqlens is not sorted
            slot = schedule.slot(n, q_start) if PACKED else n * 0
            start, stop = bounds(rows - q_start, (q_start, queries, k_start, keys), band, False)
            lowest = tl.min(tl.where(stop > 0, k_start + start, sizes[2])) // TILE
            highest = tl.cdiv(tl.max(tl.where(stop > 0, k_start + stop, 0)), TILE)
            if not SUM_KEYS:
                lowest, highest = tl.maximum(lowest, col_tile), tl.minimum(highest, col_tile + 1)
            span = (q_start[:, None], queries[:, None], k_start[:, None], keys[:, None])

            for col_index in range(lowest, highest):
                col = tl.cast(col_index, tl.int32) * TILE
                i, j = (rows - q_start)[:, None], col + tl.arange(0, TILE)[None, :] - span[2]
                seen = within(j, (start[:, None], stop[:, None]))
                for head_index in range(matrix % grid[1], whole[1], grid[1]):
                    head = tl.cast(head_index, tl.int32)
                    q_place, kv_place = (batch, head, row), (batch, head // group[0], col)
                    delta, shift, gain = saved.load(
                        rows_saved,
                        batch * sizes[0] + head,
                        slot,
                        tl.abs(rows - q_start),
                        queries,
                        PLAIN,
                    )
                    s = operands.all_dots(
                        operands.load(q, q_place, zero, sizes[1], TILE, D_QK),
                        operands.load(k, kv_place, zero, sizes[2], TILE, D_QK),
                    )
                    dp = operands.all_dots(
                        operands.load(dout, q_place, zero, sizes[1], TILE, D_V),
                        operands.load(v, kv_place, zero, sizes[2], TILE, D_V),
                    )
                    s = scores.adjusted(
                        s, batch, head, i, j, span, sizes, band, terms, PLAIN, ALIGN
                    )
                    p = scores.probabilities(
                        s, shift[:, None], gain[:, None], terms[0], PLAIN, q[0].dtype.element_ty
                    )
                    if dropout is not None:
                        keep = scores.kept(dropout, batch, head, i, j, span, sizes)
                        dp *= tl.where(keep, dropout[2], 0.0)
                    total += tl.where(seen, p * (dp - delta[:, None]), 0.0)

    if SUM_QUERIES:
        total = tl.sum(total, 0, keep_dims=True)
    if SUM_KEYS:
        total = tl.sum(total, 1, keep_dims=True)
    height, width = 1 if SUM_QUERIES else sizes[1], 1 if SUM_KEYS else sizes[2] // ALIGN * ALIGN
    out_rows = row_tile * TILE + tl.arange(0, total.shape[0])[:, None]
    out_cols = col_tile * TILE + tl.arange(0, total.shape[1])[None, :]
    ptr = dbias_ptr + (matrix.to(tl.int64) * height + out_rows) * width + out_cols
    tl.store(ptr, total.to(ptr.dtype.element_ty), mask=(out_rows < height) & (out_cols < width))
