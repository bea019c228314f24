"""What a cast is told, and the shapes that it writes. Safe on symbolic sizes."""

import struct
from typing import Any, NamedTuple

import torch

from steadfuse.ops.quant.kinds import BLOCK, CHUNK, MX, ROW, SQUARE, TENSOR, WIDTHS
from steadfuse.runtime.plan import Output, cdiv, round_up

# E4M3 and E5M2, and then the same two on gfx942
FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
MOST_MEMBERS = 4096
MOST_GROUPED_ROWS = 1 << 29


class Cast(NamedTuple):
    """The trailing arguments of the op that quantizes."""

    kind: int
    fp8: int  # Its place in FORMATS
    power_of_2: bool = False
    margin: int = 0
    epsilon: int = 0  # The bits of an fp32, since torch.compile would make a float symbolic
    swizzle: bool = False
    row_multiple: int = 1  # A usage's values are padded with zeros to these.
    column_multiple: int = 16
    keep_overflow: bool = False  # Infinity becomes NaN, where it would saturate.

    def rule(self, source: torch.dtype) -> tuple[float, float, float]:
        """What an amax is scaled to, the least amax, and the scale that replaces an infinite one"""
        ceiling = torch.finfo(source if self.kind in (BLOCK, SQUARE) else torch.float32).max
        (epsilon,) = struct.unpack("f", struct.pack("i", self.epsilon))
        return torch.finfo(FORMATS[self.fp8]).max / 2**self.margin, epsilon, ceiling


CAST_SCHEMA = ", ".join(f"{kind.__name__} {name}" for name, kind in Cast.__annotations__.items())


def padded_rows(rows: int, members: int) -> int:
    """Enough for any splits. The rows past their sum are padded as one more member."""
    return (rows + (CHUNK - 1) * (members + 1)) // CHUNK * CHUNK


def compact_blocks(rows: int, members: int) -> int:
    return (rows + (WIDTHS[MX] - 1) * members) // WIDTHS[MX]


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return round_up(rows, CHUNK), round_up(blocks, 4)


def usage_shape(rows: int, cols: int, members: int | None, columnwise: bool) -> tuple[int, int]:
    """The matrix that a usage's scales cover."""
    rows = rows if members is None else padded_rows(rows, members)
    return (cols, rows) if columnwise else (rows, cols)


def scales_output(
    kind: int, shape: tuple[int, int], members: int | None, columnwise: bool, swizzled: bool
) -> Output:
    """For a usage of `shape`, with the strides that cuBLAS takes."""
    rows, cols = shape
    by_columns: Any = (1, torch.sym_max(rows, 1))
    if kind == TENSOR:
        return Output((1 if members is None else members,), torch.float32)
    if kind == ROW:
        if columnwise and members is not None:
            return Output((rows, members), torch.float32, by_columns)
        return Output((rows, 1), torch.float32)
    blocks = cdiv(cols, WIDTHS[kind])
    if kind == SQUARE:
        return Output((cdiv(rows, WIDTHS[kind]), blocks), torch.float32)
    if kind == BLOCK:
        return Output((rows, blocks), torch.float32, by_columns)
    if swizzled:
        return Output(swizzled_shape(rows, blocks), torch.uint8)
    return Output((rows, blocks), torch.uint8, by_columns if columnwise else None)
