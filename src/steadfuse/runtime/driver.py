"""The few CUDA driver calls that the native executor needs. No CUDA toolkit is involved."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch

from steadfuse.runtime.platform import Gpu, gpu_of

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class DriverTable(ctypes.Structure):
    """`Driver` in csrc/launcher.cpp."""

    _fields_ = [
        (name, c_void_p)
        for name in (
            "launch_kernel",
            "get_device",
            "push_context",
            "pop_context",
            "error_string",
            "current_stream",
        )
    ]


class CudaDriver:
    """Opens the driver on first use, so that importing steadfuse touches no GPU."""

    def __init__(self) -> None:
        self.table = DriverTable()
        self._contexts: dict[int, int] = {}

    @functools.cached_property
    def _cuda(self) -> ctypes.CDLL:
        cuda = ctypes.CDLL("libcuda.so.1")
        functions = {
            "launch_kernel": cuda.cuLaunchKernel,
            "get_device": cuda.cuCtxGetDevice,
            "push_context": cuda.cuCtxPushCurrent_v2,
            "pop_context": cuda.cuCtxPopCurrent_v2,
            "error_string": cuda.cuGetErrorString,
            "current_stream": ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream,
        }
        for name, function in functions.items():
            setattr(self.table, name, ctypes.cast(function, c_void_p))
        return cuda

    def gpu(self, device: torch.device) -> Gpu:
        return gpu_of(device)

    def context(self, device: torch.device) -> int:
        """The device's primary context: the one that PyTorch uses."""
        if device.index not in self._contexts:
            handle, context = c_int(), c_void_p()
            self._call("cuDeviceGet", byref(handle), device.index)
            self._call("cuDevicePrimaryCtxRetain", byref(context), handle)
            self._contexts[device.index] = context.value or 0
        return self._contexts[device.index]

    def load(self, compiled: Any, device: torch.device) -> tuple[int, list[int] | None]:
        """Loads a kernel for good. Gives its handle, and its parameters' sizes if known."""
        module, function = c_void_p(), c_void_p()
        self._call("cuCtxPushCurrent_v2", c_void_p(self.context(device)))
        try:
            self._call("cuModuleLoadData", byref(module), compiled.asm["cubin"])
            self._call("cuModuleGetFunction", byref(function), module, compiled.name.encode())
            shared = compiled.metadata.shared
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            return function.value or 0, self._parameter_sizes(function)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _parameter_sizes(self, function: c_void_p) -> list[int] | None:
        if not hasattr(self._cuda, "cuFuncGetParamInfo"):  # Drivers before CUDA 12.4
            return None
        sizes: list[int] = []
        offset, size = c_size_t(), c_size_t()
        query = self._cuda.cuFuncGetParamInfo
        while query(function, c_size_t(len(sizes)), byref(offset), byref(size)) == 0:
            sizes.append(size.value)
        return sizes

    def _call(self, name: str, *args: Any) -> None:
        if error := getattr(self._cuda, name)(*args):
            text = c_char_p(b"unknown")
            self._cuda.cuGetErrorString(error, byref(text))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} in {name}")
