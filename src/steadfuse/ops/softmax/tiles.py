"""Chooses a softmax tile from the row length."""

import bisect
from typing import NamedTuple

from steadfuse.runtime.plan import next_power_of_2

# The size classes of rows that fit in registers. Longer rows are classed by powers of two. Without
# the half steps, a row just past a power of two would pay for registers that hold nothing.
_HELD = (16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)


class Tile(NamedTuple):
    threads: int
    rows: int
    chunk: int
    chunks: int  # 0: the row does not fit, and is streamed one chunk at a time
    registers: int = 0  # A cap for each thread, or 0 for none
    prefetch: int = 0  # MiB of input between a program's row and the one it prefetches, or 0

    @property
    def fewest(self) -> int:
        """The fewest chunks that a row of this size class fills."""
        at = bisect.bisect_left(_HELD, self.chunk * self.chunks)
        return _HELD[at - 1] // self.chunk + 1 if at else 1


# (kind of call, itemsize, size class): where a tile measured faster than the rule's.
_EXCEPTIONS: dict[tuple[str, int, int], Tile] = {
    ("causal", 2, 768): Tile(32, 2, 128, 6, prefetch=2),
    ("causal", 2, 1024): Tile(64, 4, 128, 8, registers=80),
    ("causal", 2, 2048): Tile(32, 1, 256, 8, prefetch=4),
    ("causal", 2, 6144): Tile(128, 1, 1024, 6, prefetch=4),
    ("causal", 2, 8192): Tile(128, 1, 1024, 8, registers=80, prefetch=4),
    ("causal", 2, 12288): Tile(128, 1, 2048, 6, prefetch=8),
    ("causal", 2, 16384): Tile(256, 1, 2048, 8, prefetch=8),
    ("causal", 4, 2048): Tile(128, 1, 512, 4, prefetch=8),
    ("causal", 4, 4096): Tile(256, 1, 2048, 0),
    ("causal", 4, 12288): Tile(512, 1, 4096, 3, prefetch=8),
    ("causal", 4, 16384): Tile(512, 1, 4096, 4, prefetch=4),
    ("causal backward", 2, 1024): Tile(32, 1, 256, 4),
    ("causal backward", 2, 2048): Tile(64, 1, 512, 4, prefetch=8),
    ("causal backward", 2, 4096): Tile(128, 1, 1024, 4, prefetch=8),
    ("causal backward", 2, 6144): Tile(128, 1, 2048, 3, prefetch=8),
    ("causal backward", 2, 8192): Tile(256, 1, 2048, 4, prefetch=8),
    ("causal backward", 2, 12288): Tile(256, 1, 2048, 6, prefetch=8),
    ("causal backward", 2, 16384): Tile(256, 1, 4096, 4, registers=128, prefetch=8),
    ("causal backward", 4, 2048): Tile(64, 1, 512, 4, prefetch=8),
    ("causal backward", 4, 4096): Tile(256, 1, 1024, 4, prefetch=8),
    ("causal backward", 4, 12288): Tile(512, 1, 2048, 6, prefetch=8),
    ("causal backward", 4, 16384): Tile(512, 1, 2048, 8, prefetch=8),
    ("masked", 2, 1536): Tile(32, 1, 256, 6, prefetch=4),
    ("masked", 2, 3072): Tile(64, 1, 1024, 3, registers=64, prefetch=8),
    ("masked", 2, 4096): Tile(128, 1, 1024, 4, prefetch=8),
    ("masked", 2, 6144): Tile(128, 1, 2048, 3, registers=64, prefetch=8),
    ("masked", 2, 8192): Tile(256, 1, 2048, 4, prefetch=8),
    ("masked", 2, 12288): Tile(256, 1, 4096, 3, registers=64, prefetch=8),
    ("masked", 2, 16384): Tile(256, 1, 2048, 8, prefetch=4),
    ("masked", 4, 2048): Tile(64, 1, 256, 8, prefetch=8),
    ("masked", 4, 3072): Tile(128, 1, 512, 6, prefetch=4),
    ("masked", 4, 6144): Tile(256, 1, 1024, 6, prefetch=4),
    ("masked", 4, 12288): Tile(512, 1, 2048, 6, prefetch=4),
    ("plain", 2, 6144): Tile(128, 1, 1024, 6, registers=64, prefetch=2),
    ("plain", 2, 8192): Tile(128, 1, 1024, 8, prefetch=8),
    ("plain", 2, 12288): Tile(128, 1, 2048, 6, prefetch=4),
    ("plain", 2, 16384): Tile(256, 1, 2048, 8, registers=80, prefetch=8),
    ("plain", 2, 131072): Tile(1024, 1, 16384, 0),
    ("plain", 4, 2048): Tile(64, 1, 512, 4, prefetch=4),
    ("plain", 4, 8192): Tile(512, 1, 4096, 0),
    ("plain", 4, 12288): Tile(512, 1, 2048, 6, prefetch=4),
    ("plain backward", 2, 16384): Tile(256, 1, 4096, 4, registers=128),
    ("plain backward", 2, 32768): Tile(512, 1, 16384, 0),
    ("plain backward", 2, 65536): Tile(1024, 1, 32768, 0),
    ("plain backward", 2, 131072): Tile(1024, 1, 32768, 0),
    ("plain backward", 4, 12288): Tile(512, 1, 4096, 3),
}


def vector_width(n_cols: int, itemsize: int) -> int:
    """Elements in one access. Rows too short to have an aligned body go one element at a time."""
    vec = 16 // itemsize
    return vec if n_cols % vec == 0 or n_cols > 128 + vec else 1


def choose(body: int, itemsize: int, backward: bool, causal: bool, masked: bool) -> Tile:
    size = _size_class(body)
    hides = "causal" if causal else "masked" if masked else "plain"
    kind = f"{hides} backward" if backward else hides
    return _EXCEPTIONS.get((kind, itemsize, size)) or _by_rule(size, itemsize, backward, causal)


def _size_class(body: int) -> int:
    at = bisect.bisect_left(_HELD, body)
    return _HELD[at] if at < len(_HELD) else next_power_of_2(body)


def _by_rule(size: int, itemsize: int, backward: bool, causal: bool) -> Tile:
    """A held row gives each thread one vector in each of its two to four chunks."""
    vec = 16 // itemsize
    if size > _HELD[-1]:
        return Tile(512, 1, 1024 * vec, 0)
    if size <= 128:
        return Tile(128, 2048 // size, size // 2, 2)
    chunk = max(128, next_power_of_2(size) // 4)
    per_row = chunk // vec
    threads = max(64, per_row)
    prefetch = 4 if size > 1024 and (causal or not backward) else 0
    return Tile(threads, threads // per_row, chunk, size // chunk, prefetch=prefetch)
