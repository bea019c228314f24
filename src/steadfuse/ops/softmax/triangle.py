"""Where a causal triangle stands. Plain integers, since they pass through op schemas."""

NONE = 0
TOP_LEFT = 1  # Row i sees the columns up to i.
BOTTOM_RIGHT = 2  # The last row sees every column.


def first_row_sees(triangle: int, n_queries: int, n_keys: int) -> int:
    """How many columns row 0 sees; each later row sees one more. May be negative."""
    return 1 if triangle == TOP_LEFT else n_keys - n_queries + 1
