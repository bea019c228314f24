"""Every pass compiles for each GPU generation, with none present, and to the code that is meant."""

import re

import pytest
import torch
from support import TARGETS, compile_call, compile_plan, meta

from steadfuse.ops.multi_tensor import checks, passes, upload
from steadfuse.ops.multi_tensor.geometry import Geometry, Window
from steadfuse.ops.multi_tensor.tiles import TILES
from steadfuse.runtime import compiler
from steadfuse.runtime.platform import H100
from steadfuse.runtime.registry import OPS

pytestmark = pytest.mark.compiler

BF16, FP32 = torch.bfloat16, torch.float32
MIXED = {"x": BF16, "w": BF16, "master": torch.int16, "m": FP32, "v": FP32}
every_pass = pytest.mark.parametrize("pass_", passes.PASSES, ids=lambda pass_: pass_.name)


def plan_of(pass_, dtypes, shapes, gpu=H100, transposed=False, on_device=True):
    lists = {
        r: [meta(*shape, dtype=dtypes[r]) for shape in shapes] for r in pass_.roles if r in dtypes
    }
    if transposed:
        lists["x"] = [meta(*shape[::-1], dtype=dtypes["x"]).T for shape in shapes]
    geometry = Geometry(
        {role: list(map(checks.describe, each)) for role, each in lists.items()}, True
    )
    numbers = dict.fromkeys(pass_.numbers, 1.0)
    numbers.update(dict.fromkeys(pass_.varying * on_device, meta(dtype=FP32)))
    flags = [meta(dtype=torch.bool), meta(dtype=torch.int32)] if on_device else [None, None]
    tables = meta(1, dtype=torch.int64), meta(1, dtype=torch.int32)
    window = Window(geometry, range(len(shapes)))
    args = (*tables, window.number, *flags, *pass_.flatten(numbers))
    planner = OPS.planners[f"_multi_tensor_walk_{pass_.name}"]
    return planner.plan(planner.signature.describe(args), lambda _: gpu)


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
def test_compiles(gpu):
    for pass_ in passes.PASSES:
        assert compile_plan(plan_of(pass_, MIXED, [(5, 7)], gpu))
    assert compile_plan(plan_of(passes.LAMB_MOMENTS, MIXED, [(5, 7)], gpu, transposed=True))
    assert compile_plan(upload.writing_plan(torch.device("meta"), gpu))
    single, count = meta(1, dtype=FP32), meta(1, dtype=torch.int32)
    assert compile_call(gpu, "_multi_tensor_total", single, True, 1.0, 0.0)
    assert compile_call(
        gpu, "_multi_tensor_hysteresis", single, count, count, single, 2.0, 0.5, 1, 1
    )


@pytest.mark.parametrize(
    ("pass_", "dtypes", "accesses"),
    [
        (passes.SCALE, dict.fromkeys("xw", BF16), {"v4.b32"}),
        (passes.ADAM, dict.fromkeys("xwmv", FP32), {"v4.b32"}),
        (passes.ADAM, MIXED | {"master": FP32}, {"v4.b32", "v2.b32"}),
        (passes.ADAM, MIXED, {"v4.b32", "v2.b32"}),
    ],
)
def test_dense_tensors_move_in_vectors_and_not_through_shared_memory(
    monkeypatch, pass_, dtypes, accesses
):
    for key, tile in TILES.items():  # The path for other tensors uses some, in large pieces.
        monkeypatch.setitem(TILES, key, tile._replace(piece=tile.threads))
    (kernel,) = compile_plan(plan_of(pass_, dtypes, [(10_000,)], on_device=False))
    for access in ("ld", "st"):
        assert set(re.findall(rf"{access}\.global\S*\.(v\d\.b32)", kernel.asm["ptx"])) == accesses
    assert kernel.metadata.shared == 0


@every_pass
def test_other_counts_and_sizes_compile_nothing(pass_):
    lists = [[(1,)], [(16,), (3, 5)], [(2**31 + 8,), (0,)], [(1024,)] * 17]
    plans = [plan_of(pass_, MIXED, shapes) for shapes in lists]
    variants = {compiler.specialise(launch)[0] for plan in plans for launch in plan.launches}
    assert len(variants) == len(plans[0].launches) == 1 + bool(pass_.sums)
