"""Ops run on the GPU if there is one, in Triton's interpreter under TRITON_INTERPRET=1, and
otherwise as the reference. The tests are the same for all three."""

import importlib.util

import hypothesis
import numpy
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
def _interpret_as_a_gpu_runs():
    """Mends the faults of Triton's interpreter.

    It truncates to bfloat16, which doubles every rounding error, and rounds some casts to FP8
    wrongly. It multiplies bfloat16 matrices as integers. Its maximum keeps NaN. And it broadcasts
    a comparison of scalars as integers, which from Triton 3.9 it then refuses as a mask.
    """
    if not INTERPRET:
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    fp8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def rounding(values, source, target, mode):
        if source == tl.float32 and target in fp8:  # As sm90's cvt.rn.satfinite
            largest, wide = torch.finfo(fp8[target]).max, torch.tensor(values)
            wide = wide.clamp(-largest, largest).where(~wide.isnan(), torch.nan)
            return wide.to(fp8[target]).view(torch.uint8).numpy()
        if source in fp8 and target == tl.float32:
            return torch.tensor(values).view(fp8[source]).float().numpy()
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            wide = torch.tensor(values).view(torch.bfloat16).float()
            return wide.where(~wide.isnan(), torch.nan).numpy()  # nanmax trips on signalling ones.
        return convert(values, source, target, mode)

    splat = interpreter.InterpreterBuilder.create_splat

    def keeping_booleans(builder, *args):
        result = splat(builder, *args)
        if any(isinstance(a, interpreter.TensorHandle) and a.data.dtype == bool for a in args):
            return interpreter.TensorHandle(result.data != 0, tl.int1)
        return result

    dot = interpreter.InterpreterBuilder.create_dot

    def widening(builder, *args):
        def wide(x):
            kind = x.dtype.scalar
            if kind != tl.bfloat16 and kind not in fp8:
                return x
            return interpreter.TensorHandle(rounding(x.data, kind, tl.float32, 0), tl.float32)

        return dot(builder, wide(args[0]), wide(args[1]), *args[2:])

    def without_nan(function):
        def choose(a, b):
            return numpy.where(a != a, b, numpy.where(b != b, a, function(a, b)))

        return lambda builder, a, b: builder.binary_op(a, b, choose)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_splat", keeping_booleans)
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", widening)
        patch.setattr(interpreter.InterpreterBuilder, "create_maxnumf", without_nan(numpy.maximum))
        patch.setattr(interpreter.InterpreterBuilder, "create_minnumf", without_nan(numpy.minimum))
        patch.setattr(interpreter, "_convert_float", rounding)
        yield
