"""Registers ops with PyTorch's dispatcher.

A *planned* op runs kernels and has no autograd; its name starts with an underscore. A *composite*
op is Python over planned ops and autograd functions, and is what users and `torch.compile` call.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from steadfuse.runtime.native import NativeExecutor, original_error
from steadfuse.runtime.plan import Output
from steadfuse.runtime.planner import Planner
from steadfuse.runtime.platform import INTERPRET
from steadfuse.runtime.selection import SELECTION
from steadfuse.runtime.signature import Signature


class Registry:
    """The ops of one namespace. `kernel_keys` are the dispatch keys whose tensors run kernels."""

    def __init__(
        self,
        namespace: str,
        native: NativeExecutor | None = SELECTION.native,
        kernel_keys: Sequence[str] = ("CUDA", "CPU") if INTERPRET else ("CUDA",),
    ) -> None:
        self.namespace = namespace
        self.planners: dict[str, Planner] = {}
        self.composites: list[str] = []
        self._native = native
        self._kernel_keys = kernel_keys
        self._library = torch.library.Library(namespace, "FRAGMENT")

    def planned(
        self,
        schema: str,
        *,
        outputs: Callable[..., Sequence[Output]],
        launches: Callable[..., None],
        reference: Callable[..., Any],
        keyed: Collection[str] = (),
    ) -> Callable[..., Any]:
        """Defines an op that runs kernels, and returns the cheapest way to call it.

        Args:
            schema: Tensors, `int`, `SymInt`, `float`, `bool` and `ScalarType`, each of which may
                be optional. `Tensor(a!)` is written in place. An argument left to its default
                saves the time of converting it.
            outputs: Validates the arguments and describes the results. Sizes may be symbolic.
            launches: Takes a `Plan` and the arguments' metadata, and adds scratch and launches.
            reference: The op in plain PyTorch, for tensors that are not on a GPU.
            keyed: The integers and floats that `outputs` and `launches` read. Each value gets a
                plan of its own. Other numbers only pass through to kernels.
        """
        signature = Signature(schema, keyed)
        name = signature.name
        planner = self.planners[name] = Planner(signature, outputs, launches)
        op = self._define(schema)

        def fake(*args: Any) -> Any:
            device, results = planner.validate(signature.complete(args))
            return signature.result([result.empty(device) for result in results])

        def run_reference(*args: Any) -> Any:
            args = signature.complete(args)
            device, expected = planner.validate(args)
            with torch.no_grad():
                values = reference(*args)
                values = (values,) if signature.num_outputs == 1 else values or ()
                # Copied, so that every path gives new tensors with the strides that were promised.
                pairs = zip(expected, values, strict=True)
                return signature.result([e.empty(device).copy_(value) for e, value in pairs])

        torch.library.register_fake(op, fake, lib=self._library)
        self._library.impl(name, run_reference, "CompositeExplicitAutograd")
        self._library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        for key in self._kernel_keys:
            if self._native is None:
                self._library.impl(name, planner.run_in_python, key)
            else:
                self._native.register(self.namespace, planner, key)
        if written := [slot for slot, parameter in signature.tensors if parameter.written]:
            self._library.impl(name, _bumping_versions(op, written), "ADInplaceOrView")
        return _restoring_errors(op.op)

    def composite(self, schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Defines an op as `function`, through which autograd and tracing pass."""
        op = self._define(schema)
        name = op.name().partition("::")[2]
        self._library.impl(name, function, "CompositeImplicitAutograd")
        self.composites.append(name)
        return op  # type: ignore[no-any-return]

    def _define(self, schema: str) -> Any:
        name = self._library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        return getattr(getattr(torch.ops, self.namespace), name).default


def _restoring_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    """The stable ABI lets the launcher throw only RuntimeError. This raises what Python raised."""

    def call(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            raise original_error(error) from None

    return call


def _bumping_versions(op: Callable[..., Any], written: list[int]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = op(*args)
        given = [arg for slot, arg in enumerate(args) if slot in written and arg is not None]
        torch.autograd.graph.increment_version(given)
        return result

    return call


OPS = Registry("steadfuse")
