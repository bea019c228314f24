"""Which values share a scale. Plain integers, since they pass through op schemas."""

TENSOR = 0
ROW = 1
BLOCK = 2  # 1 x 128
SQUARE = 3  # 128 x 128
MX = 4  # 1 x 32, with the scale as an exponent in one byte

NAMES = ("tensor", "row", "1x128", "128x128", "1x32")
WIDTHS = {BLOCK: 128, SQUARE: 128, MX: 32}

CHUNK = 128  # A group's members are padded to this many rows, and so are swizzled scales.
