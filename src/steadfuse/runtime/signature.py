"""An op's parameters: how each is keyed, and the checks that hold for every op."""

import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from steadfuse.runtime.plan import Passed, TensorMeta


class Kind(enum.IntFlag):
    """How the launcher reads an argument. The same bits as in csrc/launcher.cpp."""

    TENSOR = 1
    FLOAT = 2
    OPTIONAL = 4
    KEYED = 8


_PASSED_TYPES = {"float": "fp32", "int": "i64", "SymInt": "i64"}
_ALWAYS_KEYED = ("bool", "ScalarType")


class Parameter(NamedTuple):
    name: str
    type: str  # As in the schema, without the question mark
    optional: bool
    written: bool
    passed: Passed | None  # What the planner gets, for a scalar that is not keyed

    @property
    def kind(self) -> Kind:
        kind = Kind.OPTIONAL if self.optional else Kind(0)
        if self.type == "Tensor":
            return kind | Kind.TENSOR
        if self.passed is None:
            return kind | Kind.KEYED
        return kind | Kind.FLOAT if self.type == "float" else kind


class Signature:
    def __init__(self, schema: str, keyed: Collection[str]) -> None:
        parsed = torch._C.parse_schema(schema)
        self.name: str = parsed.name
        self.parameters = [
            _parameter(slot, argument, argument.name in keyed)
            for slot, argument in enumerate(parsed.arguments)
        ]
        self.tensors = [(i, p) for i, p in enumerate(self.parameters) if p.type == "Tensor"]
        self._defaults = tuple(argument.default_value for argument in parsed.arguments)
        self.num_outputs = len(parsed.returns)
        if unknown := set(keyed) - {p.name for p in self.parameters}:
            raise ValueError(f"keyed names {sorted(unknown)}, which are not in {schema}")
        if any(str(r.type) != "Tensor" or r.alias_info for r in parsed.returns):
            raise ValueError(f"a planned op returns only new tensors, unlike {schema}")
        if all(p.optional for _, p in self.tensors):
            raise ValueError(f"a planned op takes its device from a tensor, unlike {schema}")

    def complete(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops trailing arguments that have their default. This restores them."""
        return args + self._defaults[len(args) :]

    def describe(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments as a planner sees them, which is also the key of the plan."""
        described = []
        for slot, (parameter, arg) in enumerate(zip(self.parameters, args, strict=True)):
            if arg is None:
                pass
            elif parameter.type == "Tensor":
                aligned = arg.data_ptr() % 16 == 0
                arg = TensorMeta(
                    slot, arg.dtype, tuple(arg.shape), arg.stride(), aligned, arg.device
                )
            elif parameter.passed is not None:
                arg = parameter.passed
            described.append(arg)
        return tuple(described)

    def device(self, args: Sequence[Any]) -> torch.device:
        """The one device of the tensors among `args`."""
        device: Any = None
        for slot, parameter in self.tensors:
            tensor = args[slot]
            if tensor is None:
                if not parameter.optional:
                    raise TypeError(f"{parameter.name} must be a tensor, got None")
            elif device is None:
                device, first = tensor.device, parameter.name
            elif tensor.device != device:
                raise ValueError(f"{parameter.name} is on {tensor.device}, but {first} on {device}")
        return device  # type: ignore[no-any-return]

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        """The leading `outputs`, in the form that the dispatcher expects."""
        if self.num_outputs == 1:
            return outputs[0]
        return tuple(outputs[: self.num_outputs]) or None


def _parameter(slot: int, argument: Any, keyed: bool) -> Parameter:
    optional = isinstance(argument.real_type, torch.OptionalType)
    kind = str(argument.real_type.getElementType() if optional else argument.real_type)
    if kind not in ("Tensor", *_PASSED_TYPES, *_ALWAYS_KEYED):
        raise ValueError(f"{argument.name} has the type {kind}, which a plan cannot carry")
    if argument.kwarg_only:
        raise ValueError(f"{argument.name} must be positional")
    passed = Passed(slot, _PASSED_TYPES[kind]) if kind in _PASSED_TYPES and not keyed else None
    written = argument.alias_info is not None and argument.alias_info.is_write
    return Parameter(argument.name, kind, optional, written, passed)
