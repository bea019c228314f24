"""What the caller gave the model, for the parts within it that are not told."""

import contextvars
import functools
from typing import Any, NamedTuple

import torch

from steadfuse.integrations.transformers.families import function_of
from steadfuse.integrations.transformers.swaps import rebound

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")


class Call(NamedTuple):
    labels: bool = False
    positions: bool = True  # If not, the model counts them itself, and there are no documents.


_current = contextvars.ContextVar("call", default=Call())  # noqa: B039


def current() -> Call:
    return Call() if torch.compiler.is_compiling() else _current.get()


def noting(base: Any) -> Any:
    """Makes a model's forward pass."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return base.forward(self, *args, **kwargs)
        positions = len(args) > 1 or kwargs.get("position_ids") is not None
        token = _current.set(Call(kwargs.get("labels") is not None, positions))
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            _current.reset(token)

    return forward


def _unless_counted(create: Any, *args: Any, **kwargs: Any) -> Any:
    if "position_ids" in kwargs and not current().positions:
        kwargs["position_ids"] = None
    return create(*args, **kwargs)


def masks_of(base: Any) -> dict[str, Any]:
    """By name, the functions with which the class's forward pass makes its masks."""
    function = function_of(base.forward)
    if function is None:
        return {}
    return {n: function.__globals__[n] for n in _MASKS if n in function.__code__.co_names}


def not_waiting(base: Any) -> Any:
    """Makes a decoder's forward pass. transformers waits for the GPU to look for documents, even
    in positions that it has just counted."""
    masks = masks_of(base).items()
    return rebound(base.forward, {n: functools.partial(_unless_counted, f) for n, f in masks})
