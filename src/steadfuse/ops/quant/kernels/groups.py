"""The table that says which rows of which member each chunk of a group holds.

For splits of 130, 0 and 5 in 140 rows:

    chunk  row  live  room  member  first  chunks  block
      0      0   128   128       0      0       2      0
      1    128     2     2       0      0       2      4
      2    130     5     5       2      2       1      5
      3    135     0     5       2      3       2      6
      4    263     0     0       2      3       2     10

`live` rows are read, and `room` written: the rows past the splits' sum come out as zeros. `block`
counts the blocks of 32 rows before, as compact scales do.
"""

import triton
import triton.language as tl

from steadfuse.ops.quant import kinds

CHUNK = tl.constexpr(kinds.CHUNK)
FIELDS = tl.constexpr(7)


@triton.jit
def chunk_of(table_ptr: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    fields: tl.tuple = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(table_ptr + chunk * FIELDS + i),)
    return fields


@triton.jit
def counts_of(splits: tl.tuple, MEMBERS: tl.constexpr) -> tl.tensor:
    """Each member's rows, cut down to what fits. `splits` is (pointer, stride, members, rows)."""
    ptr, stride, n_members, n_rows = splits
    members = tl.arange(0, MEMBERS)
    asked = tl.load(ptr + members.to(tl.int64) * stride, mask=members < n_members, other=0)
    asked = tl.minimum(tl.maximum(asked.to(tl.int64), 0), n_rows)
    ends = tl.cumsum(asked, 0)
    return (tl.minimum(ends, n_rows) - tl.minimum(ends - asked, n_rows)).to(tl.int32)


@triton.jit
def table_kernel(
    table_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    splits: tl.tuple,
    n_chunks: tl.tensor,
    MEMBERS: tl.constexpr,
) -> None:
    """A program for each member, and one for what is left.

    `offsets` gets three rows: each member's rows, its first row, and its first padded row.
    """
    member, members = tl.program_id(0), tl.arange(0, MEMBERS)
    counts, n_members, n_rows = counts_of(splits, MEMBERS), splits[2], splits[3]
    earlier = tl.where(members < member, counts, 0)
    row, first = tl.sum(earlier), tl.sum(tl.cdiv(earlier, CHUNK))
    block, live = tl.sum(tl.cdiv(earlier, 32)), tl.sum(tl.where(members == member, counts, 0))
    if offsets_ptr is not None:
        tl.store(offsets_ptr + member, live)
        tl.store(offsets_ptr + (n_members + 1) + member, row)
        tl.store(offsets_ptr + 2 * (n_members + 1) + member, first * CHUNK)

    room = tl.where(member < n_members, live, n_rows - row)
    chunks = tl.where(member < n_members, tl.cdiv(live, CHUNK), n_chunks - first)
    for start in range(0, chunks, 128):
        i = start + tl.arange(0, 128)
        skip = i * CHUNK
        fields = (
            row + skip,
            tl.minimum(tl.maximum(live - skip, 0), CHUNK),
            tl.minimum(tl.maximum(room - skip, 0), CHUNK),
            tl.minimum(member, n_members - 1),
            first,
            chunks,
            block + skip // 32,
        )
        for field in tl.static_range(FIELDS):
            tl.store(table_ptr + (first + i) * FIELDS + field, fields[field], mask=i < chunks)
