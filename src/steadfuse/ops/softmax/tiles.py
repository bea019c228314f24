"""Chooses softmax tiles from the row length and the GPU."""

from typing import NamedTuple

from steadfuse.runtime.plan import next_power_of_2


class Tile(NamedTuple):
    threads: int
    rows: int
    chunk: int
    chunks: int  # 0: the row does not fit, and is streamed one chunk at a time
    extra: tuple = ()
    fewest: int = 1
    ahead: int = 0


def vector_width(n_cols: int, itemsize: int) -> int:
    """Elements in one access. Rows too short to have an aligned body go one element at a time."""
    vec = 16 // itemsize
    return vec if n_cols % vec == 0 or n_cols > 128 else 1


def choose(body: int, itemsize: int, backward: bool, causal: bool, masked: bool) -> Tile:
    width = next_power_of_2(body)
    if width > 16384:
        return Tile(512, 1, 8192, 0)
    if width <= 128:
        width = max(width, 16)
        return Tile(128, 2048 // width, width // 2, 2)
    threads = max(64, width // 32)
    ahead = (8 << 20) // (width * itemsize) // (1 + backward) if width >= 4096 else 0
    return Tile(threads, max(1, 2048 // width), width // 4, 4, (), 3, ahead)
