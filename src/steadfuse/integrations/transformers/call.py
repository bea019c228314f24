"""What the caller gave the model, for the parts within it that are not told."""

import contextvars
import functools
from typing import Any, NamedTuple

import torch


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
