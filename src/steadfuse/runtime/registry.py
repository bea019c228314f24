"""Registers ops with PyTorch's dispatcher.

A *planned* op runs kernels, and its name starts with an underscore. A *composite* op is a public
name for some Python over planned ops. An *opaque* op is Python that tracers record as one call.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from steadfuse.runtime.autograd import Gradient, autograd_kernel, cheapest_call
from steadfuse.runtime.native import NativeExecutor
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
        reference: Callable[..., Any] | None,
        keyed: Collection[str] = (),
        gradient: Gradient | None = None,
    ) -> Callable[..., Any]:
        """Defines an op that runs kernels, and returns a function of its positional arguments.

        Args:
            schema: Tensors, `int`, `SymInt`, `float`, `bool` and `ScalarType`, each of which may
                be optional. `Tensor(a!)` is written in place. An argument left to its default
                saves the time of converting it.
            outputs: Validates the arguments and describes the results. Sizes may be symbolic.
            launches: Takes a `Plan` and the arguments' metadata, and adds scratch and launches.
            reference: The op in plain PyTorch, for tensors that are not on a GPU. None if its
                caller runs one instead.
            keyed: The integers and floats that `outputs` and `launches` read. Each value gets a
                plan of its own. Other numbers only pass through to kernels.
            gradient: Without one, a backward pass through the op raises an error.
        """
        signature = Signature(schema, keyed)
        name = signature.name
        planner = self.planners[name] = Planner(signature, outputs, launches)

        def fake(*args: Any) -> Any:
            device, results = planner.validate(signature.complete(args))
            return signature.result([result.empty(device) for result in results])

        def run_reference(*args: Any) -> Any:
            if reference is None:
                raise NotImplementedError(f"{name} runs only kernels")
            args = signature.complete(args)
            device, expected = planner.validate(args)
            with torch.no_grad():
                values = reference(*args)
                values = (values,) if signature.num_outputs == 1 else values or ()
                # Copied, so that every path gives new tensors with the strides that were promised.
                pairs = zip(expected, values, strict=True)
                return signature.result([e.empty(device).copy_(value) for e, value in pairs])

        written = [slot for slot, parameter in signature.tensors if parameter.written]
        op, eager = self._define(schema), self._define(schema.replace("(", ".eager(", 1))
        for overload, full_name in ((op, name), (eager, f"{name}.eager")):
            torch.library.register_fake(overload, fake, lib=self._library)
            self._library.impl(overload, run_reference, "CompositeExplicitAutograd")
            for key in self._kernel_keys:
                if self._native is None:
                    self._library.impl(overload, planner.run_in_python, key)
                else:
                    self._native.register(self.namespace, full_name, planner, key)
            if written:
                bumping = _bumping_versions(overload, written)
                self._library.impl(overload, bumping, "ADInplaceOrView")
        self._library.impl(op, autograd_kernel(name, op, gradient), "Autograd")
        self._library.impl(eager, torch.library.fallthrough_kernel, "Autograd")
        return cheapest_call(name, op, eager, gradient)

    def composite(self, schema: str, function: Callable[..., Any]) -> None:
        """Defines an op as `function`, through which autograd and tracing pass."""
        op = self._define(schema)
        self._library.impl(op, function, "CompositeImplicitAutograd")
        self.composites.append(op.name().partition("::")[2])

    def opaque(
        self,
        schema: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        tags: Sequence[Any] = (),
    ) -> Any:
        """Defines an op as `function`, on every device. It is to be called with gradients off."""
        op = self._define(schema, tags)
        self._library.impl(op, function, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=self._library)
        return op

    def _define(self, schema: str, tags: Sequence[Any] = ()) -> Any:
        self._library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        name, _, overload = schema.partition("(")[0].partition(".")
        return getattr(getattr(getattr(torch.ops, self.namespace), name), overload or "default")


def _bumping_versions(op: Callable[..., Any], written: list[int]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = op(*args)
        given = [arg for slot, arg in enumerate(args) if slot in written and arg is not None]
        torch.autograd.graph.increment_version(given)
        return result

    return call


OPS = Registry("steadfuse")
