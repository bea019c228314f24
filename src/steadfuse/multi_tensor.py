"""Ops on whole lists of tensors, each in a few launches. See docs/multi-tensor.md."""

from steadfuse.ops.layout.ops import pad_last_dim, transpose_to_bhsd
from steadfuse.ops.multi_tensor.ops.scaling import (
    axpby,
    l2norm,
    l2norm_scale,
    scale,
    unscale_l2norm,
    update_scale_hysteresis,
)
from steadfuse.ops.multi_tensor.ops.steps import adagrad, adam, lamb, novograd, sgd

__all__ = [
    "adagrad",
    "adam",
    "axpby",
    "l2norm",
    "l2norm_scale",
    "lamb",
    "novograd",
    "pad_last_dim",
    "scale",
    "sgd",
    "transpose_to_bhsd",
    "unscale_l2norm",
    "update_scale_hysteresis",
]
