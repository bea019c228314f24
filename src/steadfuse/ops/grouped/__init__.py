"""Grouped matrix products, and the mixture of experts that is built on them."""
