"""Modules, with TransformerEngine's arguments where it has the same module."""

from steadfuse.nn.softmax import FusedScaleMaskSoftmax

__all__ = ["FusedScaleMaskSoftmax"]
