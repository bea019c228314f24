"""Derivatives of planned ops, at the least cost in host time.

An autograd kernel in Python costs more than the rest of a call, even when nothing needs a gradient.
So a planned op has two overloads. The default one has such a kernel, and is what every tracer and
transform sees: a recorded graph keeps its gradients. The `eager` one has none, and is called only
from here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling

from steadfuse.runtime.native import original_error

# TorchScript's tracer, whose public half PyTorch 2.16 has dropped
_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)

T = TypeVar("T")


class Gradient(NamedTuple):
    """As for `torch.library.register_autograd`, except that `args` may lack trailing defaults."""

    save: Callable[[Any, tuple[Any, ...], Any], None]  # (ctx, args, output)
    backward: Callable[..., Any]  # (ctx, *output gradients), giving one gradient for each argument


def _function(name: str, op: Callable[..., Any], gradient: Gradient | None) -> Any:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"{name} has no derivative")

    save, backward = gradient or Gradient(lambda *_: None, refuse)

    def forward(ctx: Any, *args: Any) -> Any:
        output = op(*args)
        save(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Fused" + name.title().replace("_", ""), (Function,), methods)


def autograd_kernel(name: str, op: Any, gradient: Gradient | None) -> Callable[..., Any]:
    """For the default overload, `op`."""

    def below(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    function = _function(name, below, gradient)

    def kernel(*args: Any) -> Any:
        # In forward mode, a tensor carries a derivative without requiring grad.
        tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
        dual = any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
        if dual or (is_grad_enabled() and _any_requires_grad(*args)):
            return function.apply(*args)
        return below(*args)

    return kernel


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a transform is watching, and so needs to see an op."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
    )


def constant(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def cheapest_call(name: str, op: Any, eager: Any, gradient: Gradient | None) -> Callable[..., Any]:
    """A function that does what the default overload `op` does, and raises the planner's errors."""
    bare = eager.op
    # Function.apply spends microseconds on torch.func before it calls this.
    apply = super(Function, _function(name, bare, gradient)).apply

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return op(*args)
        try:
            if is_recorded() or forward_ad._current_level >= 0:
                return op(*args)
            if _any_requires_grad(*args) and is_grad_enabled():
                return apply(*args)
            return bare(*args)
        except RuntimeError as error:
            original = original_error(error)
            if original is None:
                raise
        try:
            raise original  # Out here, so that it keeps its own cause.
        finally:
            del original  # A cycle through this frame would keep the arguments' memory.

    return call
