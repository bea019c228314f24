"""The kernels compile for each GPU generation, and fit it."""

import pytest
import torch
from experts_oracle import GPT_OSS
from support import TARGETS, PlannedCalls, compile_plan, meta

import steadfuse as sf
from steadfuse.ops.grouped import stage
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.runtime.platform import H100

pytestmark = pytest.mark.compiler


def kernels_for(gpu, tokens, dtype=torch.bfloat16, **options):
    module = sf.nn.MoE(8, 512, 256, True, "meta", dtype, **options)
    for weight in (module.fc1.weight, module.fc2.weight):
        weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
    x, weights = (meta(tokens, n, dtype=dtype).requires_grad_() for n in (512, 2))
    with PlannedCalls() as recorder:
        y = module(x, meta(tokens, 2, dtype=torch.int64), weights)
        y.backward(torch.empty_like(y))
    plans = [p.plan(p.signature.describe(args), lambda _: gpu) for p, args in recorder.calls]
    return [kernel for plan in plans for kernel in compile_plan(plan)]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [(name, gpu) for name in (None, "current") for gpu in TARGETS if not name or gpu.arch != 80],
    ids=lambda value: str(getattr(value, "arch", value)),
)
def test_each_gpu(name, gpu, monkeypatch):
    monkeypatch.setattr(stage, "uses_fnuz", lambda _: gpu.backend == "hip")
    kernels = kernels_for(gpu, 4096, recipe=NAMED.get(name))
    assert max(k.metadata.shared for k in kernels) <= (227 if gpu.arch == 90 else 64) << 10


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (4096, dict(activation=GPT_OSS, fuse_wgrad_accumulation=True)),
        (64, dict(activation=sf.SwiGLU(interleave=32))),
        (4096, dict(recipe=NAMED["per-row"], dtype=torch.float32)),
        (4096, dict(recipe=NAMED["block"])),
        (4096, dict(recipe=NAMED["delayed"], activation=GPT_OSS)),
    ],
    ids=["main_grad", "few rows", "fp32 results", "blocks", "delayed"],
)
def test_hoppers_tiles_fit(tokens, options):
    assert max(k.metadata.shared for k in kernels_for(H100, tokens, **options)) <= 227 << 10
