"""The Python half of the native executor: loads the launcher, and answers its cache misses."""

import ctypes
import math
import threading
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadfuse.runtime import compiler
from steadfuse.runtime.driver import CudaDriver
from steadfuse.runtime.plan import Launch, Plan
from steadfuse.runtime.planner import CACHE_CAPACITY, Planner
from steadfuse.runtime.wire import Codec, PackedLaunch

LAUNCHER_PATH = Path(__file__).with_name("_launcher.so")

_PLAN, _LAUNCH, _EXPLAIN_ALLOCATION = range(3)
_Callback = ctypes.CFUNCTYPE(None, c_int32, POINTER(c_int64), c_size_t, POINTER(c_int64), c_void_p)

_failure = threading.local()


def original_error(error: RuntimeError) -> BaseException | None:
    """The Python exception behind `error`, since the launcher can throw only RuntimeError."""
    original: BaseException | None = vars(_failure).pop("error", None)
    return original if original is not None and _message(original) in str(error) else None


def _message(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class _Kernel(NamedTuple):
    """A loaded kernel whose parameter layout the driver has confirmed."""

    function: int
    threads: int
    shared_bytes: int
    scratch_bytes: int  # For each program, for its tensor descriptors


class NativeExecutor:
    """Registers ops with the launcher. Raises OSError if that cannot be loaded."""

    def __init__(self, driver: CudaDriver, capacity: int = CACHE_CAPACITY) -> None:
        # PyDLL keeps the GIL during these short calls, so a miss does not queue for it twice.
        self._library = library = ctypes.PyDLL(str(LAUNCHER_PATH))
        library.steadfuse_register.argtypes = [
            *[c_char_p] * 4,
            *[c_size_t] * 2,
            _Callback,
            c_void_p,
        ]
        library.steadfuse_register.restype = c_bool
        library.steadfuse_reply.argtypes = [c_void_p, c_bool, c_char_p, c_size_t]
        library.steadfuse_reply.restype = None
        self._codec = Codec(library)
        self._driver = driver
        self._capacity = capacity
        self._callbacks: list[Any] = []
        self._kernels: dict[tuple[compiler.Variant, torch.device], _Kernel | None] = {}

    @property
    def delegated_kernels(self) -> int:
        """How many of the kernels used so far go through Triton's launcher."""
        return sum(kernel is None for kernel in list(self._kernels.values()))

    def register(self, namespace: str, name: str, planner: Planner, dispatch_key: str) -> None:
        def answer(request: int, key: Any, key_size: int, slots: Any, reply: int) -> None:
            try:
                ok, data = True, self._answer(planner, request, tuple(key[:key_size]), slots)
            except BaseException as error:  # Ctrl-C during a compilation, too
                _failure.error = error
                ok, data = False, _message(error).encode(errors="replace")
            self._library.steadfuse_reply(reply, ok, data, len(data))

        self._callbacks.append(_Callback(answer))
        kinds = bytes(parameter.kind for parameter in planner.signature.parameters)
        names = map(str.encode, (namespace, name, dispatch_key))
        table = ctypes.addressof(self._driver.table)
        if not self._library.steadfuse_register(
            *names, kinds, len(kinds), self._capacity, self._callbacks[-1], table
        ):
            raise RuntimeError(f"the launcher could not register {namespace}::{name}")

    def _answer(self, planner: Planner, request: int, key: tuple[int, ...], slots: Any) -> bytes:
        args = self._codec.decode_key(planner.signature, key)
        if request == _PLAN:
            return self._encode(planner.plan(args, self._driver.gpu))
        if request == _LAUNCH:
            plan, run = planner.prepared(args, self._driver.gpu)
            words = slots[: len(args) + len(plan.buffers)]
            run(self._codec.decode_slots(planner.signature, words))
        else:
            planner.plan(args, self._driver.gpu).allocate()
        return b""

    def _encode(self, plan: Plan) -> bytes:
        packed = []
        for launch in plan.launches:
            if (step := self._pack(plan, launch)) is None:
                return self._codec.encode_plan(plan, 0, None)
            packed.append(step)
        return self._codec.encode_plan(plan, self._driver.context(plan.device), packed)

    def _pack(self, plan: Plan, launch: Launch) -> PackedLaunch | None:
        variant, args = compiler.specialise(launch)
        try:
            kernel = self._kernels[variant, plan.device]
        except KeyError:
            kernel = self._kernels[variant, plan.device] = self._load(plan, variant)
        if kernel is None:
            return None
        size = kernel.scratch_bytes * math.prod(launch.grid)
        # Triton appends two pointers: its global scratch, and its profiler's.
        args += (plan.scratch((size,), torch.uint8) if size else 0, 0)
        return PackedLaunch(kernel.function, launch.grid, kernel.threads, kernel.shared_bytes, args)

    def _load(self, plan: Plan, variant: compiler.Variant) -> _Kernel | None:
        compiled = compiler.compile_variant(variant, plan.gpu)
        meta = compiled.metadata
        special = ("launch_pdl", "launch_cooperative_grid", "profile_scratch_size")
        if meta.num_ctas != 1 or any(getattr(meta, name, False) for name in special):
            return None
        function, sizes = self._driver.load(compiled, plan.device)
        if sizes != [*variant.parameter_sizes(), 8, 8]:
            return None
        return _Kernel(function, 32 * meta.num_warps, meta.shared, meta.global_scratch_size)
