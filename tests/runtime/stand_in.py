"""A CUDA driver that records what the launcher asks of it, for tensors on the CPU."""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_uint, c_void_p
from typing import NamedTuple

from steadfuse.runtime.driver import DriverTable
from steadfuse.runtime.platform import H100

CONTEXT, STREAM = 0xC0, 0x57
CPU_INDEX = -1


class Recorded(NamedTuple):
    kernel: str
    grid: tuple
    block: tuple
    stream: int
    params: list  # The bytes of each
    contexts: list  # Those pushed at the time


class RecordingDriver:
    def __init__(self):
        self.launches = []
        self.kernels = [None]
        self.pushed = []
        self.current_device = CPU_INDEX
        self.launch_error = 0
        self.report_sizes = lambda sizes: sizes
        self._message = c_char_p(b"a made-up fault")
        argument_types = {
            "launch_kernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
            "get_device": (POINTER(c_int),),
            "push_context": (c_void_p,),
            "pop_context": (c_void_p,),
            "error_string": (c_int, POINTER(c_char_p)),
            "current_stream": (c_int32, POINTER(c_void_p)),
        }
        self._callbacks = {
            name: CFUNCTYPE(c_int, *types)(getattr(self, name))
            for name, types in argument_types.items()
        }
        self.table = DriverTable(
            **{name: ctypes.cast(f, c_void_p) for name, f in self._callbacks.items()}
        )

    def gpu(self, device):
        return H100

    def context(self, device):
        return CONTEXT

    def load(self, compiled, device):
        """The real driver reads the parameters from the machine code; this, from its PTX."""
        declaration = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]
        self.kernels.append((compiled.name, sizes))
        return len(self.kernels) - 1, self.report_sizes(sizes)

    def launch_kernel(self, function, x, y, z, block_x, block_y, block_z, _, stream, params, extra):
        name, sizes = self.kernels[function]
        values = [ctypes.string_at(params[i], size) for i, size in enumerate(sizes)]
        block = (block_x, block_y, block_z)
        self.launches.append(Recorded(name, (x, y, z), block, stream, values, list(self.pushed)))
        return self.launch_error

    def get_device(self, device):
        device[0] = self.current_device
        return 0

    def push_context(self, context):
        self.pushed.append(context)
        return 0

    def pop_context(self, _):
        self.pushed.pop()
        return 0

    def error_string(self, error, text):
        text[0] = self._message
        return 0

    def current_stream(self, device, stream):
        stream[0] = STREAM
        return 0
