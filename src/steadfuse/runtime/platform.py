"""What a planner may know about the GPU."""

import functools
import os
from typing import NamedTuple

import torch

# Read once, with the spellings that Triton accepts, since Triton fixes it as kernels are defined.
INTERPRET = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


class Gpu(NamedTuple):
    """A compilation target, and the sizes that tiles are chosen by."""

    backend: str  # "cuda" or "hip"
    arch: int | str  # 90, "gfx942"
    warp_size: int
    multiprocessors: int


# The interpreter runs the plans of this GPU.
H100 = Gpu("cuda", 90, 32, 132)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The facts of `device`. This is the first thing in steadfuse to touch a GPU."""
    if INTERPRET:
        return H100
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = facts.gcnArchName.split(":")[0]
        return Gpu("hip", arch, facts.warp_size, facts.multi_processor_count)
    return Gpu("cuda", 10 * facts.major + facts.minor, 32, facts.multi_processor_count)
