"""The tiles of the norms, as a pure function of a row's length."""

from typing import NamedTuple

from steadfuse.runtime.plan import cdiv, next_power_of_2


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    resident: int = 0  # In the backward pass, the programs on each multiprocessor
    ahead: int = 0  # and the turns by which they prefetch


# By the longest row that each is for. A row that is longer than all is read more than once.
FORWARD = {
    128: Tile(32, 128, 4),
    256: Tile(16, 256, 4),
    512: Tile(8, 512, 4),
    2048: Tile(1, 512, 2),
    4096: Tile(1, 1024, 4),
    8192: Tile(1, 2048, 8),
    16384: Tile(1, 4096, 16),
}
BACKWARD = {
    128: Tile(16, 128, 8, 4, 0),
    256: Tile(8, 256, 8, 4, 0),
    512: Tile(4, 512, 8, 4, 0),
    768: Tile(1, 256, 1, 12, 2),
    1024: Tile(1, 1024, 4, 8, 2),
    1536: Tile(1, 512, 2, 6, 2),
    2048: Tile(1, 1024, 4, 4, 2),
    3072: Tile(1, 1024, 4, 3, 2),
    4096: Tile(1, 2048, 8, 2, 2),
    5120: Tile(1, 1024, 4, 2, 2),
    6144: Tile(1, 2048, 8, 2, 2),
    8192: Tile(1, 4096, 16, 1, 1),
    16384: Tile(1, 4096, 16, 1, 0),
}
# LayerNorm takes more registers, and three of these programs would not fit.
CENTRED_BACKWARD = BACKWARD | {3072: Tile(1, 1024, 4, 2, 2)}


def choose(table: dict[int, Tile], cols: int) -> tuple[Tile, int]:
    """The tile, and how many of them side by side a program holds."""
    longest = next((n for n in table if cols <= n), max(table))
    tile, width = table[longest], max(16, next_power_of_2(cols))
    if width < tile.cols:
        tile = tile._replace(rows=tile.rows * tile.cols // width, cols=width)
    return tile, cdiv(min(cols, longest), tile.cols) or 1
