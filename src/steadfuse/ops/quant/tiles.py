"""The tile of a cast, as a pure function of what it writes."""

from typing import NamedTuple

from steadfuse.ops.quant.kinds import BLOCK, MX, ROW, SQUARE, TENSOR
from steadfuse.runtime.plan import next_power_of_2


class Tile(NamedTuple):
    rows: int  # At most a chunk
    cols: int
    warps: int
    run: int = 1  # Adjacent rows in one thread
    prefetch: int = 0  # MiB of input between what a program reads and what it prefetches


LONGEST_HELD_ROW = 16384

# By kind, and whether anything runs down the columns: the columnwise usage, or the sums.
CASTS = {
    (TENSOR, False): Tile(64, 256, 8),
    (TENSOR, True): Tile(64, 128, 4, 8),
    (ROW, False): Tile(16, 256, 4),
    (ROW, True): Tile(64, 256, 8, 1, 4),
    (BLOCK, False): Tile(8, 256, 4),
    (BLOCK, True): Tile(128, 128, 4, 16, 7),
    (SQUARE, False): Tile(128, 128, 4),
    (SQUARE, True): Tile(128, 128, 4, 16, 8),
    (MX, False): Tile(32, 256, 8),
    (MX, True): Tile(64, 128, 4, 8, 8),
}
MEASURES = {TENSOR: Tile(128, 128, 8), ROW: Tile(128, 128, 4, 16)}


def held_rows(cols: int) -> Tile:
    """Whole rows, which are then measured and cast in one read."""
    width = max(128, next_power_of_2(cols))
    return Tile(max(1, 4096 // width), width, 4 if width <= 8192 else 8)
