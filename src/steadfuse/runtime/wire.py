"""The 64-bit words that the launcher and the planner exchange: keys one way, plans the other.

csrc/launcher.cpp writes keys, and csrc/plan.h reads plans.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from steadfuse.runtime.plan import Passed, Plan, TensorMeta
from steadfuse.runtime.signature import Signature


class PackedLaunch(NamedTuple):
    function: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    args: list[Any]  # One for each parameter of the compiled kernel


class Codec:
    """Translates with the running PyTorch's own codes for dtypes and device types."""

    def __init__(self, shims: ctypes.CDLL) -> None:
        dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
        names = {dtype: str(dtype).replace("torch.", "aoti_torch_dtype_") for dtype in dtypes}
        self._dtype_codes = {d: shims[name]() for d, name in names.items() if hasattr(shims, name)}
        self._dtypes = {code: dtype for dtype, code in self._dtype_codes.items()}
        self._device_types = {
            shims[f"aoti_torch_device_type_{name}"](): name for name in ("cpu", "cuda")
        }
        self._devices: dict[tuple[int, int], torch.device] = {}
        self._device_codes: dict[torch.device, tuple[int, int]] = {}

    def decode_key(self, signature: Signature, key: tuple[int, ...]) -> tuple[Any, ...]:
        """What `Signature.describe` gives for the same arguments."""
        args: list[Any] = []
        at = len(signature.parameters)
        for slot, parameter in enumerate(signature.parameters):
            if not key[slot]:
                args.append(None)
            elif parameter.type == "Tensor":
                dtype, device_type, index, aligned, ndim = key[at : at + 5]
                at += 5 + 2 * ndim
                shape, strides = key[at - 2 * ndim : at - ndim], key[at - ndim : at]
                if dtype not in self._dtypes:
                    raise TypeError(f"{parameter.name} has a dtype that kernels do not take")
                device = self._devices.get((device_type, index)) or self._device(device_type, index)
                args.append(
                    TensorMeta(slot, self._dtypes[dtype], shape, strides, aligned == 1, device)
                )
            elif parameter.passed is not None:
                args.append(parameter.passed)
            else:
                args.append(self._scalar(parameter.type, key[at]))
                at += 1
        return tuple(args)

    def decode_slots(self, signature: Signature, words: Sequence[int]) -> list[Any]:
        """A call's addresses and scalars, for Triton's launcher."""
        slots: list[Any] = list(words)
        for slot, parameter in enumerate(signature.parameters):
            if parameter.type == "float":
                slots[slot] = struct.unpack("f4x", struct.pack("q", words[slot]))[0]
        return slots

    def encode_plan(
        self, plan: Plan, context: int, launches: Sequence[PackedLaunch] | None
    ) -> bytes:
        """With `launches` None, the launcher allocates and then calls Python to launch."""
        words = [*self._device_codes[plan.device], context, launches is None, len(plan.buffers)]
        for buffer in plan.buffers:
            ndim = len(buffer.shape)
            words += (self._dtype_codes[buffer.dtype], ndim, *buffer.shape, ndim, *buffer.strides)
        words.append(len(launches or ()))
        for function, grid, threads, shared_bytes, args in launches or ():
            params, patches = list(args), []
            for i, arg in enumerate(args):
                kind = type(arg)
                if kind is TensorMeta or kind is Passed:
                    params[i] = arg.slot
                    patches.append(i)
                elif kind is float:
                    params[i] = int.from_bytes(ctypes.c_float(arg), "little")
            words += (function, *grid, threads, shared_bytes)
            words += (len(params), *params, len(patches), *patches)
        return struct.pack(f"{len(words)}q", *words)

    def _device(self, device_type: int, index: int) -> torch.device:
        name = self._device_types[device_type]
        device = torch.device(name, index) if index >= 0 else torch.device(name)
        self._device_codes[device] = (device_type, index)
        self._devices[device_type, index] = device
        return device

    def _scalar(self, kind: str, word: int) -> Any:
        if kind == "bool":
            return bool(word)
        if kind == "float":
            return struct.unpack("d", struct.pack("q", word))[0]
        return self._dtypes[word] if kind == "ScalarType" else word
