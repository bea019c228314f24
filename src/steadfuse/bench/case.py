"""What a family of benchmarks declares."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

OURS = "steadfuse"
_BLOCK = 1 << 16

# Does whatever is not to be timed, and returns the call that is.
Contender = Callable[[], Callable[[], Any]]


class Work(NamedTuple):
    """A case's inputs, bound to everyone who can work on them. Ours are named from OURS."""

    contenders: dict[str, Contender]
    error: Callable[[Any], float]  # Of a contender's result, relative to the right one


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Work]
    bytes: int = 0  # The fewest that must cross the memory bus
    flops: int = 0  # In matrix products
    latency: bool = False  # Each call is timed alone, so host and GPU overlap only within it.
    saves: bool = False  # A call is a forward pass, whose result holds what it saved.


@dataclasses.dataclass
class Staged:
    """For a latency case: a call, and what is done before each one without being timed."""

    before: Callable[[], Any]
    call: Callable[[], Any]

    def __call__(self) -> Any:
        return self.call()


class NotInstalledError(Exception):
    """A contender's package is missing, so it is left out."""


def peer(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise NotInstalledError(module) from error


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` at its best: afresh, and for the one shape that it will see."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """That of the worst block of values, so that a few wrong rows show among many."""

    def norms(values: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(values, (0, -len(values) % _BLOCK))
        return padded.view(-1, _BLOCK).norm(dim=1)  # type: ignore[no-any-return]

    expected = expected.flatten()
    return float((norms(result.detach().flatten() - expected) / norms(expected)).max())
