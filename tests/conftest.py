"""Ops run on the GPU if there is one, in Triton's interpreter under TRITON_INTERPRET=1, and
otherwise as the reference. The tests are the same for all three."""

import importlib.util

import hypothesis
import pytest
import torch
from support import DEVICE

from steadfuse.runtime.platform import INTERPRET
from steadfuse.runtime.selection import SELECTION

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests run in one process for each core.

AVAILABLE = {
    "gpu": DEVICE.type == "cuda",
    "kernels": DEVICE.type == "cuda" or INTERPRET,
    "compiler": not INTERPRET and importlib.util.find_spec("triton") is not None,
    "launcher": SELECTION.native is not None,
    "uninterpreted": not INTERPRET,
}


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if not AVAILABLE.get(marker.name, True):
            pytest.skip(f"needs: {marker.name}")
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _round_bfloat16_as_a_gpu_does():
    """Triton's interpreter truncates to bfloat16, which doubles every rounding error."""
    if not INTERPRET:
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return torch.tensor(values).view(torch.bfloat16).float().numpy()
        return convert(values, source, target, mode)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", rounding)
        yield
