"""The device under test, its inputs, and the one accuracy rule."""

import ast
import os
import re
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadfuse.runtime import compiler
from steadfuse.runtime.platform import H100, INTERPRET, Gpu
from steadfuse.runtime.registry import OPS

DEVICE = (
    torch.device("cuda", 0) if torch.cuda.is_available() and not INTERPRET else torch.device("cpu")
)
BACKEND = "inductor" if DEVICE.type == "cuda" else "aot_eager"  # For torch.compile
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
TARGETS = [Gpu("cuda", 80, 32, 108), H100, Gpu("cuda", 100, 32, 148), Gpu("hip", "gfx942", 64, 304)]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def like(tensor):
    """The same values each time, for an incoming gradient."""
    values = torch.arange(tensor.numel(), device=tensor.device).sin()
    return values.to(tensor.dtype).view(tensor.shape)


def coin(*shape, p=0.3):
    return (torch.rand(shape) < p).to(DEVICE)


def reversed_dimensions(t):
    order = list(reversed(range(t.dim())))
    return t.permute(order).contiguous().permute(order)


LAYOUTS = {
    "transposed": reversed_dimensions,
    "strided": lambda t: torch.stack([t, torch.ones_like(t)], -1)[..., 0],
    "padded": lambda t: torch.cat([t, torch.ones_like(t[..., :1])], -1)[..., :-1],
    "unaligned": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
    "expanded rows": lambda t: t[..., :1].expand(t.shape),
}


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class PlannedCalls(TorchDispatchMode):
    """Records (planner, arguments) of each planned op that runs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        namespace, _, name = op.name().partition("::")
        if namespace == OPS.namespace and name in OPS.planners:
            planner = OPS.planners[name]
            self.calls.append((planner, planner.signature.complete(args)))
        return op(*args, **(kwargs or {}))


def scattered_reductions(ttgir):
    """The layouts of reductions whose axis has a gap among the bits of the lane.

    Triton 3.6 shuffles over adjacent bits alone, so it gets those wrong, and only on a GPU.
    """
    lanes = dict(re.findall(r"^(#linear\d*) = .* lane = (\[\[.*?\]\])", ttgir, re.MULTILINE))
    reductions = r'"tt.reduce".*?axis = (\d+).*?\}\) : \(tensor<[^,]*, ([^\n]*?)>[,)] '
    for axis, layout in re.findall(reductions, ttgir, re.DOTALL):
        if name := re.search(r"#linear\d*", layout):
            bases = ast.literal_eval(lanes[name[0]])
            for dim in reversed(re.findall(r"dim = (\d+)", layout)):
                bases = [base[: int(dim)] + base[int(dim) + 1 :] for base in bases]
            if "0" in "".join("01"[base[int(axis)] > 0] for base in bases).strip("0"):
                yield layout


def compile_plan(plan):
    gpu = plan.gpu
    if gpu.backend == "hip":
        pytest.importorskip("triton", "3.5", reason="older ones need ROCm's own linker")
    kernels = [
        compiler.compile_variant(compiler.specialise(step)[0], gpu) for step in plan.launches
    ]
    assert all(kernel.asm["cubin" if gpu.backend == "cuda" else "hsaco"] for kernel in kernels)
    assert not [layout for k in kernels for layout in scattered_reductions(k.asm["ttgir"])]
    return kernels


def compile_call(gpu, name, *args):
    planner = OPS.planners[name]
    return compile_plan(planner.plan(planner.signature.describe(args), lambda _: gpu))


def assert_accurate(name, ours, plain, exact, scale=None):
    """Against fp64, our error is at most twice plain PyTorch's in the same dtype.

    Where few values matter, PyTorch's error can be zero by luck. So the rounding of one value is
    allowed instead: of the largest in `scale`, by default the exact result. In fp32, where each
    step of the arithmetic shows, that of four.
    """
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype), name
    error, plain_error = ((t.detach().double() - exact).norm().item() for t in (ours, plain))
    largest = (exact if scale is None else scale).abs().max().item()
    roundings = 4 if ours.dtype == torch.float32 else 1
    allowed = max(2 * plain_error, roundings * torch.finfo(ours.dtype).eps * largest)
    assert error <= allowed, f"{name}: error {error:.3g}, where PyTorch's is {plain_error:.3g}"


def run_python(code, **environment):
    """Runs `code` in a new process, and requires it to succeed."""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done
