"""Gives a module another forward pass, by way of a subclass with the same name.

The module keeps its identity, parameters and hooks. transformers looks classes up by name, and
writes that name into a checkpoint's configuration.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any

import torch

# From a class to its new `forward`
Maker = Callable[[Any], Callable[..., Any]]


def _blank(base: type, maker: Maker) -> Any:
    return object.__new__(_subclass(base, maker))


@functools.cache
def _subclass(base: Any, maker: Maker) -> Any:
    def reduce(self: torch.nn.Module, _: int) -> Any:  # Pickle would find `base` by that name.
        return _blank, (base, maker), self.__getstate__()

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = dict(forward=maker(base), __reduce_ex__=reduce, _steadfuse_maker=staticmethod(maker))
    return type(base)(base.__name__, (base,), names | members)


def maker_of(module: torch.nn.Module) -> Maker | None:
    return getattr(type(module), "_steadfuse_maker", None)


def original(module: Any) -> Any:
    """Its class, or the one that it had before a swap."""
    return type(module).__base__ if "_steadfuse_maker" in vars(type(module)) else type(module)


def swap(module: torch.nn.Module, maker: Maker) -> bool:
    """Returns whether it now has that forward pass. `device_map` and `Trainer` give a module one of
    its own, which would not call the class's."""
    if maker_of(module) is None and "forward" not in vars(module):
        base: Any = type(module)
        module.__class__ = _subclass(base, maker)
    return maker_of(module) is maker


def while_set(forward: Any, variable: ContextVar[bool], value: Callable[[Any, Any], bool]) -> Any:
    """`forward`, which tells the modules within it something about its arguments."""

    @functools.wraps(forward)
    def telling(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        token = variable.set(value(args, kwargs))
        try:
            return forward(self, *args, **kwargs)
        finally:
            variable.reset(token)

    return telling


def rebound(function: Any, meanings: dict[str, Any]) -> Any:
    """A copy of `function` and of its decorators, in which some global names have new meanings."""
    names, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = CellType(rebound(wrapped, meanings))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    else:  # By the name of the file, torch.compile would look the old meaning up.
        names = {key: old for key, old in names.items() if key != "__name__"} | meanings
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.wraps(function)(copy) if wrapped else copy


def is_watched(module: torch.nn.Module) -> bool:
    """Whether someone else's code sees what goes into or comes out of the module."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return (
        bool(forward or backward)
        or "forward" in vars(module)
        or bool(torch.nn.modules.module._has_any_global_hook())
    )
