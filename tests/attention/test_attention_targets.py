"""The attention kernels compile for each GPU, within its shared memory, and not for each length."""

import pytest
import torch
from support import TARGETS, compile_plan, meta

from steadfuse.ops.attention import checks
from steadfuse.ops.attention.problem import BSHD, THD, Problem
from steadfuse.runtime import compiler
from steadfuse.runtime.platform import H100
from steadfuse.runtime.registry import OPS

pytestmark = pytest.mark.compiler

# Those of sm80's tiles have to fit sm86 and sm89 too.
SHARED_KIB = {80: 99, 90: 227, 100: 227, "gfx942": 64}


def problem(d_qk, d_v, tokens=4000, dtype=torch.bfloat16, left=-1, **options):
    sizes = [(32, d_qk), (8, d_qk), (8, d_v)]
    batch, layout = ((), THD) if "cu_seqlens_q" in options else ((2,), BSHD)
    qkv = [meta(*batch, tokens, *size, dtype=dtype) for size in sizes]
    return Problem(*qkv, layout, layout, left, 0, False, **options)


def plans(p, gpu):
    out, lse, details = (result.empty("meta") for result in checks.forward(*p))
    calls = {"_attention": p}
    calls["_attention_backward"] = (out, None, out, lse, details, p.bias is not None, *p)
    for name, args in calls.items():
        planner = OPS.planners[name]
        yield planner.plan(planner.signature.describe(args), lambda _: gpu)


def packed(sequences):
    sums = meta(sequences + 1, dtype=torch.int32)
    return {"cu_seqlens_q": sums, "cu_seqlens_kv": sums}


def everything(n=4000):
    options = {"mask": meta(n, n, dtype=torch.bool), "bias": meta(32, n, n, dtype=torch.float32)}
    options |= {"alibi_slopes": meta(32), "seed": meta(2, dtype=torch.int32), "dropout": 0.1}
    return options | {"sink": meta(32), "max_logit": True}


PROBLEMS = {
    "window": problem(64, 64, left=127, sink=meta(32)),
    "packed": problem(128, 128, **packed(8)),
    "192/128": problem(192, 128),
    "odd and few tiles": problem(20, 7, 100),
    "everything": problem(128, 128, **everything()),
    "everything at 256": problem(256, 256, **everything(), **packed(3)),
    "fp32 at 256": problem(256, 256, dtype=torch.float32),
}


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
@pytest.mark.parametrize("case", PROBLEMS)
def test_compiles(case, gpu):
    for plan in plans(PROBLEMS[case], gpu):
        for kernel in compile_plan(plan):
            assert kernel.metadata.shared <= 1024 * SHARED_KIB[gpu.arch], kernel.name


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
def test_the_sink_on_top_compiles(gpu):
    out, lse = meta(2, 512, 4, 64).transpose(1, 2), meta(2, 4, 512, dtype=torch.float32)
    for name, args in [("_add_sink", (out, lse)), ("_sink_gradient", (out, out, lse))]:
        planner = OPS.planners[name]
        described = planner.signature.describe((*args, meta(4)))
        assert compile_plan(planner.plan(described, lambda _: gpu))


@pytest.mark.parametrize("is_packed", [False, True])
def test_200_lengths_compile_only_what_the_shortest_and_longest_did(is_packed):
    def variants(lengths):
        problems = [problem(128, 128, n, **packed(n % 9) if is_packed else {}) for n in lengths]
        launches = [step for p in problems for plan in plans(p, H100) for step in plan.launches]
        return {compiler.specialise(step)[0] for step in launches}

    assert variants(range(2, 8000, 40)) == variants([2, 8000])
