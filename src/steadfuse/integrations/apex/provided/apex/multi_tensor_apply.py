"""Calls an op of `amp_C`."""

from collections.abc import Callable
from typing import Any


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], *args: Any) -> Any:
        """`args` are the flag, the lists, and the op's own."""
        return op(self.chunk_size, *args)


multi_tensor_applier = MultiTensorApply(1 << 16)
