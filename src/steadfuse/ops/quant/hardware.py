"""What each GPU does with FP8."""

import torch

from steadfuse.runtime.autograd import constant
from steadfuse.runtime.platform import Gpu, gpu_of


def require_fp8(gpu: Gpu) -> None:
    if gpu.arch < 89 if isinstance(gpu.arch, int) else not gpu.arch.startswith(("gfx94", "gfx95")):
        name = f"sm{gpu.arch}" if isinstance(gpu.arch, int) else gpu.arch
        raise ValueError(f"FP8 needs a GPU from sm89, or gfx942 or gfx950, got {name}")


def casts_exactly(gpu: Gpu) -> bool:
    """Whether Triton's cast from fp32 is one instruction, which rounds once and saturates."""
    return isinstance(gpu.arch, int) and gpu.arch >= 90


@constant
def uses_fnuz(device: torch.device) -> bool:
    return device.type == "cuda" and str(gpu_of(device).arch).startswith("gfx94")
