"""A plan: the buffers and kernel launches of one call, worked out from metadata alone.

A call has numbered *slots*: its arguments, then its outputs, then scratch. A plan refers to
tensors and to run-time scalars by slot, so it serves every call that has the same metadata.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from steadfuse.runtime.platform import Gpu


class TensorLike(Protocol):
    """What an op's `outputs` function may read of a tensor. The sizes may be symbolic."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...


class TensorMeta(NamedTuple):
    """A tensor as a planner sees it. As a kernel argument it stands for the tensor's address."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool  # The address is a multiple of 16.
    device: torch.device


class Passed:
    """A scalar that is not keyed. A planner can hand it to a kernel, but cannot read it."""

    __slots__ = ("slot", "type")

    def __init__(self, slot: int, type: str) -> None:
        self.slot = slot
        self.type = type  # Triton's name for it

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a planner cannot read a scalar that is not keyed")

    __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__  # There is one for each parameter, so keys match by identity.


class Output(NamedTuple):
    """A tensor that an op returns. Contiguous, unless `strides` says otherwise."""

    shape: Sequence[int]
    dtype: torch.dtype
    strides: Sequence[int] | None = None

    def empty(self, device: torch.device) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Launch(NamedTuple):
    kernel: Any  # A @triton.jit function
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # In the kernel's order, constants included
    options: tuple[tuple[str, Any], ...]  # Triton's: num_warps, num_stages, ...


class Plan:
    """What an op's planner fills in."""

    __slots__ = ("buffers", "device", "first_buffer", "gpu", "launches", "outputs")

    def __init__(
        self, device: torch.device, gpu: Gpu, num_args: int, outputs: Sequence[Output]
    ) -> None:
        self.device = device
        self.gpu = gpu
        self.first_buffer = num_args
        self.buffers: list[TensorMeta] = []
        self.launches: list[Launch] = []
        self.outputs = [self.scratch(*output) for output in outputs]

    def scratch(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> TensorMeta:
        """Uninitialised memory for the duration of one call."""
        strides = contiguous_strides(shape) if strides is None else tuple(strides)
        slot = self.first_buffer + len(self.buffers)
        buffer = TensorMeta(slot, dtype, tuple(shape), strides, True, self.device)
        self.buffers.append(buffer)
        return buffer

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **args: Any) -> None:
        """Adds a launch. Keywords are the kernel's parameters, and Triton's options."""
        x, y, z = (*grid, 1, 1)[:3]
        if x >= 1 << 31 or y >= 1 << 16 or z >= 1 << 16:
            raise ValueError(f"the input is too large: {kernel.__name__} needs a grid of {grid}")
        try:
            values = tuple(map(args.pop, kernel.arg_names))
        except KeyError as missing:
            raise TypeError(f"{kernel.__name__} needs the argument {missing}") from None
        if x and y and z:
            self.launches.append(Launch(kernel, (x, y, z), values, tuple(args.items())))

    def allocate(self) -> list[torch.Tensor]:
        return [
            torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device=b.device)
            for b in self.buffers
        ]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b  # The form that symbolic sizes simplify best


def round_up(n: int, unit: int) -> int:
    return cdiv(n, unit) * unit


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 1 else 1
