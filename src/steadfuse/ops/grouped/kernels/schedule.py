"""The list of a grouped product's tiles, in the order in which programs take them.

For splits of 130, 0 and 5, and tiles of 128 rows that lie two across:

    member  row  live  padded  down  across
         0    0   128       0     0       0
         0  128     2     128     1       0
         0    0   128       0     0       1
         0  128     2     128     1       1
         2  130     5     256     0       0
         2  130     5     256     0       1

`padded` is the row as a group's scales count it. A tile of a weight's gradient spans all of its
member's rows. The list comes after one entry with the number of tiles and the sum of the splits.
"""

import triton
import triton.language as tl

from steadfuse.ops.quant.kernels.groups import CHUNK, counts_of

FIELDS = tl.constexpr(6)


@triton.jit
def entry(table_ptr: tl.tensor, tile: tl.tensor) -> tl.tuple:
    table_ptr += (tl.cast(tile, tl.int64) + 1) * FIELDS
    fields: tl.tuple = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(table_ptr + i),)
    return fields


@triton.jit
def schedule_kernel(
    table_ptr: tl.tensor,
    splits: tl.tuple,
    rows: tl.tensor,
    across: tl.tensor,
    band: tl.tensor,
    outer: tl.tuple,
    MEMBERS: tl.constexpr,
) -> None:
    """Some programs for each member. Its tiles go in bands of `band` down, which share their reads.

    They have `rows` rows, or else `outer` is (tiles down, fewest rows, most rows): only members of
    such lengths are listed, and the longest first, so that no long tile starts at the end.
    """
    member, members = tl.program_id(0), tl.arange(0, MEMBERS)
    counts = counts_of(splits, MEMBERS)
    count = tl.sum(tl.where(members == member, counts, 0))
    before = members < member
    row = tl.sum(tl.where(before, counts, 0))
    padded = tl.sum(tl.where(before, tl.cdiv(counts, CHUNK), 0)) * CHUNK
    if outer is None:
        downs = tl.cdiv(counts, rows)
    else:
        listed = (members < splits[2]) & (counts >= outer[1]) & (counts <= outer[2])
        downs = tl.where(listed, outer[0], 0)
        before = (counts > count) | ((counts == count) & before)
    if member + tl.program_id(1) == 0:
        tl.store(table_ptr, tl.sum(downs) * across)
        tl.store(table_ptr + 1, tl.sum(counts))

    first = tl.sum(tl.where(before, downs, 0)).to(tl.int64) * across
    height = tl.sum(tl.where(members == member, downs, 0))
    for start in range(512 * tl.program_id(1), height * across, 512 * tl.num_programs(1)):
        tile = start + tl.arange(0, 512)
        top, within = tile // (band * across) * band, tile % (band * across)
        tall = tl.maximum(tl.minimum(band, height - top), 1)
        down = top + within % tall
        if outer is None:
            skip = down * rows
            span = (row + skip, tl.minimum(count - skip, rows), padded + skip)
        else:
            span = (row, count, padded)
        fields = (member, span[0], span[1], span[2], down, within // tall)
        entries = table_ptr + (first + tile + 1) * FIELDS
        for i in tl.static_range(FIELDS):
            tl.store(entries + i, fields[i], mask=tile < height * across)
