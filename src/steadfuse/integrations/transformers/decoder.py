"""Keeps a decoder from looking for documents in positions that it has just counted.

To look, transformers waits for the GPU, and the host can no longer work ahead of it.
"""

import contextvars
import functools
from typing import Any

import torch

from steadfuse.integrations.transformers.families import function_of
from steadfuse.integrations.transformers.swaps import rebound, while_set

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
_counted = contextvars.ContextVar("counted", default=False)


def counts_positions() -> bool:
    """Whether the running decoder was given none."""
    return not torch.compiler.is_compiling() and _counted.get()


def _unless_counted(create: Any, *args: Any, **kwargs: Any) -> Any:
    if counts_positions():
        kwargs["position_ids"] = None
    return create(*args, **kwargs)


def not_waiting(base: Any) -> Any:
    names = getattr(function_of(base.forward), "__globals__", {})
    masks = {n: functools.partial(_unless_counted, names[n]) for n in _MASKS if n in names}
    return while_set(
        rebound(base.forward, masks),
        _counted,
        lambda args, kwargs: len(args) < 2 and kwargs.get("position_ids") is None,
    )
