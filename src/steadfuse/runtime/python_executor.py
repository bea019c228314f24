"""Runs a plan through Triton's own launcher, or in its interpreter."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steadfuse.runtime import compiler
from steadfuse.runtime.plan import Launch, Passed, Plan, TensorMeta
from steadfuse.runtime.platform import INTERPRET

# Takes the values of a call's slots: tensors or their addresses, and scalars.
Runner = Callable[[Sequence[Any]], None]

# Never emptied: a captured CUDA graph may launch a kernel long after its plan is gone.
_compiled: dict[tuple[compiler.Variant, torch.device], Any] = {}


def prepare(plan: Plan) -> Runner:
    """Compiles and loads the plan's kernels, so that nothing can fail between its launches."""

    def guard() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if INTERPRET else torch.cuda.device(plan.device)

    with guard():
        steps = [(_launcher(plan, launch), launch.args) for launch in plan.launches]

    def run(slots: Sequence[Any]) -> None:
        with guard():
            for launcher, args in steps:
                launcher(*_fill(args, slots))

    return run


def _fill(args: tuple[Any, ...], slots: Sequence[Any]) -> list[Any]:
    filled = list(args)
    for i, arg in enumerate(args):
        kind = type(arg)
        if kind is TensorMeta or kind is Passed:
            filled[i] = slots[arg.slot]
        elif kind is tuple:
            filled[i] = tuple(_fill(arg, slots))
    return filled


def _launcher(plan: Plan, launch: Launch) -> Any:
    if INTERPRET:
        return _quietly(launch.kernel[launch.grid])
    variant, _ = compiler.specialise(launch)
    key = (variant, plan.device)
    if key not in _compiled:
        _compiled.setdefault(key, compiler.compile_variant(variant, plan.gpu))
    kernel = _compiled[key]
    launcher = kernel[launch.grid]
    if getattr(kernel.metadata, "global_scratch_size", 0):
        return lambda *args: contextvars.copy_context().run(_with_scratch, launcher, args)
    return launcher


def _quietly(launcher: Callable[..., None]) -> Callable[..., None]:
    """The interpreter computes in NumPy, which warns of the infinities that kernels rely on."""
    import numpy

    return numpy.errstate(all="ignore")(launcher)


def _with_scratch(launcher: Callable[..., None], args: tuple[Any, ...]) -> None:
    """Launches a kernel that makes tensor descriptors, leaving the user's allocator in place."""
    from triton.runtime import _allocation

    # A context variable from Triton 3.5, which the copied context protects; a global before.
    previous = _allocation._allocator
    _allocation.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        launcher(*args)
    finally:
        _allocation._allocator = previous
