"""Chooses a softmax tile from the row length."""

from typing import NamedTuple

from steadfuse.runtime.plan import next_power_of_2

_NARROWEST = 16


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
        return self.chunks // 2 + 1 if self.chunk * self.chunks > _NARROWEST else 1


# (kind of call, itemsize, size class): where a tile measured faster than the rule's.
_EXCEPTIONS: dict[tuple[str, int, int], Tile] = {}


def vector_width(n_cols: int, itemsize: int) -> int:
    """Elements in one access. Rows too short to have an aligned body go one element at a time."""
    vec = 16 // itemsize
    return vec if n_cols % vec == 0 or n_cols > 128 + vec else 1


def choose(body: int, itemsize: int, backward: bool, causal: bool, masked: bool) -> Tile:
    width = max(next_power_of_2(body), _NARROWEST)
    hides = "causal" if causal else "masked" if masked else "plain"
    kind = f"{hides} backward" if backward else hides
    return _EXCEPTIONS.get((kind, itemsize, width)) or _by_rule(width, itemsize, backward, causal)


def _by_rule(width: int, itemsize: int, backward: bool, causal: bool) -> Tile:
    """A held row gives each thread one vector in each of four chunks, or two if it is short."""
    vec = 16 // itemsize
    if width > 16384 or (causal and width * itemsize > 16384):
        threads = min(width // 64, 512)
        return Tile(threads, 1, 2 * threads * vec, 0)
    if width <= 128:
        return Tile(128, 2048 // width, width // 2, 2)
    chunks = 2 if width == 256 else 4
    per_row = width // chunks // vec
    threads = max(64, per_row)
    prefetch = 8 if width >= 4096 and (causal or not backward) else 0
    return Tile(threads, threads // per_row, width // chunks, chunks, prefetch=prefetch)
