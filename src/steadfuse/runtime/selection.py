"""Which executor serves GPU tensors in this process, and why."""

from typing import NamedTuple

import torch

from steadfuse.runtime.driver import CudaDriver
from steadfuse.runtime.native import NativeExecutor
from steadfuse.runtime.platform import INTERPRET


class Selection(NamedTuple):
    native: NativeExecutor | None
    reason: str


def _select() -> Selection:
    if INTERPRET:
        return Selection(None, "TRITON_INTERPRET is set")
    if torch.version.hip:
        return Selection(None, "the launcher drives only NVIDIA GPUs, and this PyTorch is for ROCm")
    # A tuple, since nightly builds such as 2.10.0.dev sort before "2.10".
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        return Selection(None, f"the launcher needs PyTorch 2.10, and this is {torch.__version__}")
    try:
        return Selection(NativeExecutor(CudaDriver()), "the launcher loaded on the stable ABI")
    except OSError as error:
        return Selection(None, f"the launcher did not load: {error}")


SELECTION = _select()


def describe_path(device: torch.device) -> str:
    """The code that ops run for tensors on `device`, in words."""
    if INTERPRET:
        return "Triton kernels in Triton's interpreter"
    if device.type != "cuda":
        return "the plain PyTorch reference"
    if SELECTION.native is None:
        return "Triton kernels through the Python executor"
    if SELECTION.native.delegated_kernels:
        return "Triton kernels through the native executor, some by Triton's own launcher"
    return "Triton kernels through the native executor (the C++ launcher)"
