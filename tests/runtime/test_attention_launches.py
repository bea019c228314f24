"""Attention's plans, which are the largest, pass through the native executor whole."""

import pytest
import torch
from stand_in import RecordingDriver

from steadfuse.ops.attention import checks, planned, planning
from steadfuse.ops.attention.problem import KEYED, SCHEMA, THD
from steadfuse.runtime.native import NativeExecutor
from steadfuse.runtime.registry import Registry


@pytest.mark.launcher
@pytest.mark.compiler
def test_no_launch_is_handed_to_triton():
    driver = RecordingDriver()
    executor = NativeExecutor(driver)
    registry = Registry("attention_launches", executor, ["CPU"])
    forward, backward = (
        registry.planned(
            f"_{name}({arguments}) -> ({', '.join(['Tensor'] * results)})",
            outputs=getattr(checks, name),
            launches=getattr(planning, name),
            reference=None,
            keyed=KEYED,
        )
        for name, arguments, results in [("forward", SCHEMA, 3), ("backward", planned._BACKWARD, 5)]
    )
    q, k = (torch.zeros(200, heads, 64, dtype=torch.bfloat16) for heads in (4, 2))
    sums = torch.tensor([0, 50, 200])
    args = (q, k, k, THD, THD, -1, 0, False, 0.25, torch.zeros(4), sums, sums)
    results = forward(*args)
    backward(results[0], None, *results, False, *args)
    assert [launch.kernel.removesuffix("_kernel") for launch in driver.launches] == [
        *("schedule", "attention_fwd", "schedule", "attention_dq", "schedule", "attention_dkv"),
        *("add_parts", "add_parts", "sink_grad"),
    ]
    assert executor.delegated_kernels == 0
