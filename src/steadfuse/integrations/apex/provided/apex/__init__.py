"""steadfuse under apex's name. This is not NVIDIA's apex."""

from . import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
