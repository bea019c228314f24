"""What follows a product of rows by weights. `kernels/rows.py` describes each."""

PLAIN = 0
GATED = 1
GRADIENT = 2
