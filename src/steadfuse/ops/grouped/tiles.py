"""The tiles of grouped products, as a pure function of the problem and the GPU."""

from typing import NamedTuple

from steadfuse.ops.grouped.endings import GATED, PLAIN
from steadfuse.runtime.platform import Gpu


class Tile(NamedTuple):
    rows: int
    cols: int  # For GATED, pairs of columns
    step: int
    warps: int
    stages: int
    piece: int = 64  # Columns that are finished and stored at a time
    resident: int = 1  # Programs on each multiprocessor
    flatten: bool = True  # The next tile's loads start before this one's ending.
    tma_store: bool = True
    waves: int = 1


OUTER = 3  # The weight's gradient, beside the three endings
BAND = 16  # Tiles down that run together
FEW = 64  # Up to so many rows for each member, the time goes on moving the weights.
THIN = 16  # Up to so many columns, a product is a weighted sum for a bias.
# Hopper adds FP8 products in about 14 bits, and loses 7% of 4,096 that have one sign. Backward
# passes let it do so for no more terms than this.
NARROW_TERMS = 1024

# Where GATED is not listed, it runs by itself after a PLAIN product. In FP8, a step of OUTER is at
# most the 128 rows that members are padded to.
HOPPER = {
    (PLAIN, "blocks"): Tile(64, 128, 128, 4, 4, resident=2),
    (PLAIN, "few"): Tile(64, 256, 64, 4, 5),
    (PLAIN, "many"): Tile(128, 256, 64, 8, 4),
    (PLAIN, "narrow"): Tile(128, 256, 128, 8, 4),
    (PLAIN, "promoted"): Tile(128, 128, 256, 8, 3),
    (GATED, "few"): Tile(64, 64, 128, 4, 4),
    (OUTER, "blocks"): Tile(64, 128, 128, 4, 4, resident=2, waves=3),
    (OUTER, "few"): Tile(64, 128, 64, 4, 2, piece=128, resident=3),
    (OUTER, "many"): Tile(128, 256, 64, 8, 4, waves=3),
    (OUTER, "narrow"): Tile(128, 256, 128, 8, 4, waves=3),
    (OUTER, "promoted"): Tile(128, 128, 128, 4, 3, piece=32, resident=2, waves=3),
}
ALONE = Tile(32, 64, 0, 4, 1, resident=1 << 12, flatten=False, tma_store=False)


def is_tuned(gpu: Gpu, itemsize: int) -> bool:
    return gpu.arch == 90 and itemsize < 4


def choose(kernel: int, work: str, gpu: Gpu, itemsize: int) -> Tile | None:
    if kernel == GATED and not (is_tuned(gpu, itemsize) and (kernel, work) in HOPPER):
        return None
    if work == "thin":
        rows, cols = (16, 64) if kernel == OUTER else (64, 16)
        return Tile(rows, cols, 128 // itemsize, 4, 3, cols, 4, False, False)
    if is_tuned(gpu, itemsize):
        return HOPPER[kernel, work]
    # Within the 64 KiB of shared memory that every other GPU has.
    side = 64 if itemsize == 4 or work in ("few", "blocks") else 128
    stages = 3 if gpu.backend == "cuda" else 1
    return Tile(side, side, 64 // itemsize, 4, stages, 64, 2, False, False)
