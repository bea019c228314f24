"""The kernels compile for each GPU generation, and move whole vectors."""

import re

import pytest
import torch
from support import TARGETS, PlannedCalls, compile_plan, meta

import steadfuse as sf
from steadfuse.ops.cross_entropy.planned import cross_entropy, scaled
from steadfuse.ops.linear import ops as linear
from steadfuse.ops.linear.gated import gated_mlp
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.runtime.platform import H100

pytestmark = pytest.mark.compiler


def norm(n, **options):
    x, weight = meta(999, n).requires_grad_(), meta(n).requires_grad_()
    return sf.layer_norm(x, weight, weight, residual=x, **options)[1 if options else 0]


def rope(**options):
    starts, table = meta(5, dtype=torch.int32), meta(99, 32)
    x = meta(99, 8, 96).requires_grad_()
    return sf.rope(x, table, table, layout="thd", cu_seqlens=starts, **options)


def loss():
    factors = meta(9, dtype=torch.float32)
    return cross_entropy(meta(9, 50264), meta(9, dtype=torch.int64), factors, 50257, -100, 0.0)


CALLS = {
    "narrow norm": lambda: norm(64),
    "norm": lambda: norm(2880),
    "long norm": lambda: norm(20000),
    "rope": rope,
    "interleaved rope": lambda: rope(interleaved=True),
    "swiglu": lambda: sf.swiglu(meta(99, 512).requires_grad_()),
    "gpt-oss": lambda: sf.swiglu(
        meta(99, 512).requires_grad_(), activation=sf.SwiGLU(interleave=1)
    ),
    "loss": loss,
    "scaling": lambda: scaled(meta(9, 999).float(), meta().float(), torch.bfloat16),
}


def gated():
    layers = [sf.nn.Linear(64, 64, False, "meta", torch.bfloat16, recipe=NAMED["current"])] * 3
    x = sf.rms_norm(meta(99, 64), None, recipe=NAMED["current"])
    weights, settings = zip(*((layer.weight, layer.settings()) for layer in layers), strict=True)
    return gated_mlp(x, weights, settings)


def kernels_for(gpu, call):
    with PlannedCalls() as recorder:
        y = call()
        if y.requires_grad:
            y.backward(torch.empty_like(y))
    plans = [p.plan(p.signature.describe(args), lambda _: gpu) for p, args in recorder.calls]
    return [kernel for plan in plans for kernel in compile_plan(plan)]


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
@pytest.mark.parametrize("name", CALLS)
def test_each_gpu(name, gpu):
    kernels = kernels_for(gpu, CALLS[name])
    assert max(k.metadata.shared for k in kernels) <= 64 << 10
    for kernel in kernels:
        if gpu == H100 and "sums" not in kernel.name:
            for access in ("ld", "st"):
                assert re.search(rf"{access}\.global\S*\.v4\.b32", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        *((name, H100) for name in ("per-row", "block", "mxfp8")),
        *(("current", g) for g in TARGETS[1:]),
    ],
    ids=lambda value: str(getattr(value, "arch", value)),
)
def test_a_norm_within_a_cast(name, gpu, monkeypatch):
    monkeypatch.setattr(linear, "uses_fnuz", lambda _: gpu.backend == "hip")
    assert kernels_for(gpu, lambda: norm(2048, recipe=NAMED[name]))


def test_swiglu_within_a_cast():
    assert sum(k.name == "swiglu_cast_kernel" for k in kernels_for(H100, gated)) == 4
