"""The tiles of the three main kernels, as a pure function of the problem and the GPU."""

from typing import NamedTuple

from steadfuse.runtime.plan import cdiv
from steadfuse.runtime.platform import Gpu


class Tile(NamedTuple):
    rows: int  # That a program owns: queries, or keys for "dkv"
    step: int  # Of the other side, in each turn of its loop
    warps: int
    stages: int
    tma: bool = False
    registers: int = 0  # For each thread at most, or 0 for as many as the compiler likes


NARROW = 512  # Where a query sees at most this many keys, a program's start is much of its cost.

# By kernel, the head size rounded up, and whether the band is narrow. For 16 bits on Hopper.
HOPPER = {
    ("forward", 64, False): Tile(64, 64, 4, 2, True),
    ("forward", 64, True): Tile(64, 64, 4, 2, False, 128),
    ("forward", 128, False): Tile(64, 64, 4, 3, False),
    ("forward", 128, True): Tile(64, 32, 4, 3, False),
    ("forward", 192, False): Tile(128, 64, 8, 3, True),
    ("forward", 256, False): Tile(128, 64, 8, 2, True),
    ("dq", 64, False): Tile(64, 64, 4, 3, False),
    ("dq", 64, True): Tile(64, 32, 4, 3, False, 96),
    ("dq", 128, False): Tile(128, 64, 8, 3, False),
    ("dq", 128, True): Tile(64, 64, 4, 2, False),
    ("dq", 192, False): Tile(128, 64, 8, 3, True),
    ("dq", 256, False): Tile(64, 64, 4, 2, True),
    ("dkv", 64, False): Tile(64, 64, 4, 4, True),
    ("dkv", 64, True): Tile(64, 64, 4, 3, False, 0),
    ("dkv", 128, False): Tile(128, 64, 8, 3, True),
    ("dkv", 128, True): Tile(64, 32, 4, 3, False),
    ("dkv", 192, False): Tile(64, 32, 4, 3, True),
    ("dkv", 256, False): Tile(64, 64, 8, 2, True),
}


def choose(kernel: str, gpu: Gpu, head: int, itemsize: int, seen: int, dense_terms: bool) -> Tile:
    """`seen` is the most keys that a query sees. `dense_terms` says that a mask or a bias is read
    for each score, which takes shared memory and registers of its own."""
    size = max(64, cdiv(head, 64) * 64)
    if itemsize == 4:
        return Tile(32 if size <= 128 else 16, 32 if size == 64 else 16, 4, 1)
    if gpu.backend == "cuda" and gpu.arch == 90:
        tile = HOPPER[kernel, size, seen <= NARROW and size <= 128]
        return (
            tile._replace(step=min(tile.step, 32), stages=2, registers=0) if dense_terms else tile
        )
    # Within the 64 KiB of shared memory that every other GPU has.
    if size > 128:
        return Tile(32, 16 if kernel == "dkv" else 32, 4, 1)
    return Tile(
        64, 64 if size == 64 and not dense_terms else 32, 4, 2 if gpu.backend == "cuda" else 1
    )
