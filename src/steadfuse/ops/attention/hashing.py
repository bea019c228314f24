"""The constants of dropout's hash, which the kernels and the reference share.

An entry's fate is a hash of the seed and its place, so every kernel finds the same in any order.
"""

# The multipliers of Chris Wellons's public-domain lowbias32
FIRST, SECOND = 0x7FEB352D, 0x846CA68B
STEP = 0x9E3779B9  # From one key to the next: 2^32 over the golden ratio


def threshold(dropout: float) -> int:
    """An entry is dropped if the top 29 bits of its hash are less than this."""
    return round(dropout * 2**29)
