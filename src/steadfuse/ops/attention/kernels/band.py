"""Which keys a query sees, and which queries see a key.

A *band* is (left, right, 1 for the bottom-right diagonal or 0). With KEYS, a function's `index` or
`first` counts keys and its result counts queries; without, the other way round.
"""

import triton
import triton.language as tl


@triton.jit
def _ends(
    first: tl.tensor, span: tl.tuple, band: tl.tuple, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """The start of what the first of ROWS meets, and the stop of what the last real one does."""
    _, queries, _, keys = span
    left, right, bottom_right = band
    offset = (keys - queries) * bottom_right
    if KEYS:
        last = tl.minimum(first + ROWS, keys)
        start, stop = first - offset - right, tl.minimum(last - offset + left, queries)
    else:
        last = tl.minimum(first + ROWS, queries)
        start, stop = first + offset - left, tl.minimum(last + offset + right, keys)
    start = tl.maximum(start, 0)
    met = (last > first) & (stop > start)
    return tl.where(met, start, 0), tl.where(met, stop, 0)


@triton.jit
def bounds(index: tl.tensor, span: tl.tuple, band: tl.tuple, KEYS: tl.constexpr) -> tl.tuple:
    """The range that each of `index` meets. An empty one is (0, 0)."""
    return _ends(index, span, band, 1, KEYS)


@triton.jit
def reach(
    first: tl.tensor, span: tl.tuple, band: tl.tuple, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """A range with all that a tile meets. It starts at a multiple of 16, for vector loads."""
    start, stop = _ends(first, span, band, ROWS, KEYS)
    return start // 16 * 16, stop


@triton.jit
def within(index: tl.tensor, ends: tl.tuple) -> tl.tensor:
    # Unsigned, so that one comparison tests both ends.
    return (index - ends[0]).to(tl.uint32) < (ends[1] - ends[0]).to(tl.uint32)


@triton.jit
def on_edge(
    first: tl.tensor,
    other: tl.tensor,
    span: tl.tuple,
    band: tl.tuple,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Whether some of the ROWS from `first` do not meet some of the STEP from `other`."""
    _, first_stop = bounds(first, span, band, KEYS)
    last_start, last_stop = bounds(first + (ROWS - 1), span, band, KEYS)
    return (other < last_start) | (other + STEP > tl.minimum(first_stop, last_stop))
