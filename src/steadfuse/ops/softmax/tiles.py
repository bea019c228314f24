"""Chooses a softmax tile from the row length. The thresholds were measured on an H200."""

from typing import NamedTuple

from steadfuse.runtime.plan import next_power_of_2

_PREFETCH_BYTES = 8 << 20  # How far ahead to prefetch: a sixth of the L2 cache


class Tile(NamedTuple):
    threads: int
    rows: int
    chunk: int
    chunks: int  # 0: the row does not fit, and is streamed one chunk at a time
    registers: int = 0  # A cap for each thread, or 0 for none
    fewest: int = 1  # The fewest chunks that a row of this size class fills
    ahead: int = 0  # Rows between a program's own and the one it prefetches, or 0 for none


def vector_width(n_cols: int, itemsize: int) -> int:
    """Elements in one access. Rows too short to have an aligned body go one element at a time."""
    vec = 16 // itemsize
    return vec if n_cols % vec == 0 or n_cols > 128 + vec else 1


def choose(body: int, itemsize: int, backward: bool, causal: bool, masked: bool) -> Tile:
    width = next_power_of_2(body)
    vec = 16 // itemsize
    if width > 16384 or (causal and width * itemsize > 16384):
        threads = min(width // 64, 512)
        return Tile(threads, 1, 2 * threads * vec, 0)
    if width <= 128:
        width = max(width, 16)
        return Tile(128, 2048 // width, width // 2, 2)
    if width == 256:
        return Tile(64, vec // 2, 128, 2, 0, 2)
    per_row = width // 4 // vec
    threads = max(64, per_row)
    prefetch = width >= 4096 and (causal or not backward)
    ahead = _PREFETCH_BYTES // (width * itemsize * (1 + backward)) if prefetch else 0
    return Tile(threads, threads // per_row, width // 4, 4, 0, 3, ahead)
