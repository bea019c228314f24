"""Enters an autograd function only when a derivative may be asked for, and cheaply then."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function, forward_ad

_transforms_active = torch._C._are_functorch_transforms_active
_any_requires_grad = torch._C._any_requires_grad


def differentiable(op: Callable[..., Any], function: type[Function]) -> Callable[..., Any]:
    """Calls the planned `op`, or `function`, which takes the same arguments and wraps it."""
    # Function.apply spends microseconds on torch.func before it calls this.
    apply = super(Function, function).apply  # type: ignore[misc]

    def call(*args: Any) -> Any:
        # Under torch.func and forward mode, a tensor can carry a derivative without requires_grad.
        if _transforms_active() or forward_ad._current_level >= 0:
            return function.apply(*args)
        if torch.is_grad_enabled() and _any_requires_grad(*args):
            return apply(*args)
        return op(*args)

    return call
