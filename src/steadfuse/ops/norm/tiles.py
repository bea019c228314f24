"""The tiles of the norms, as a pure function of a row's length."""

from typing import NamedTuple

from steadfuse.runtime.plan import next_power_of_2


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    resident: int = 0  # In the backward pass, the programs on each multiprocessor
    ahead: int = 0  # and the turns by which they prefetch


# By the columns. A longer row than the last is read more than once.
FORWARD = {
    128: Tile(16, 128, 4),
    256: Tile(8, 256, 4),
    512: Tile(4, 512, 4),
    1024: Tile(2, 1024, 4),
    2048: Tile(1, 2048, 4),
    4096: Tile(1, 4096, 8),
    8192: Tile(1, 8192, 8),
    16384: Tile(1, 16384, 16),
}
BACKWARD = {
    128: Tile(16, 128, 4, 4, 1),
    256: Tile(8, 256, 4, 4, 1),
    512: Tile(4, 512, 4, 4, 1),
    1024: Tile(2, 1024, 4, 4, 1),
    2048: Tile(1, 2048, 4, 4, 1),
    4096: Tile(1, 4096, 8, 2, 1),
    8192: Tile(1, 8192, 16, 1, 1),
    16384: Tile(1, 16384, 16, 1, 1),
}


def choose(table: dict[int, Tile], cols: int) -> Tile:
    width = max(16, next_power_of_2(cols))
    tile = table[min(max(width, min(table)), max(table))]
    return (
        tile._replace(rows=tile.rows * tile.cols // width, cols=width)
        if width < tile.cols
        else tile
    )
