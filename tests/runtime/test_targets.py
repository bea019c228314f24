"""Every kernel compiles for each GPU generation, with none present."""

import re

import pytest
import torch
from support import TARGETS, compile_call, meta

import steadfuse  # noqa: F401
from steadfuse.runtime.platform import H100
from steadfuse.runtime.registry import OPS

pytestmark = pytest.mark.compiler


def softmax_calls(x):
    batch, heads, queries, keys = x.shape
    mask = meta(batch, 1, queries, keys, dtype=torch.bool)
    return [
        ("_softmax", x, 1.0, 0, None),
        ("_softmax_backward", x, x, 1.0, 0),
        ("_sink_softmax", x, 1.0, 2, mask, meta(heads)),
        ("_sink_softmax_backward", x, x, 1.0, 2, meta(*x.shape[:3], dtype=torch.float32)),
    ]


CALLS = {
    "short rows": softmax_calls(meta(2, 4, 49, 49, dtype=torch.float16)),
    "transposed": softmax_calls(meta(2, 4, 512, 512, dtype=torch.float32).mT),
    "odd held rows": softmax_calls(meta(2, 4, 4097, 4097)),
    "streamed rows": softmax_calls(meta(2, 4, 512, 65536)),
    "rows in segments": softmax_calls(meta(1, 2, 1, 999_999)),
    "padded copies": [("_copy_rows", 8, meta(2, 3, 5, 20), meta(9, 7).T, *[None] * 6)],
}


def test_every_planned_op_is_covered():
    # In their own folders
    elsewhere = "multi_tensor|attention|_add_sink|_sink_gradient|quantize|swizzle"
    elsewhere += "|grouped|_route|_spread|_combine|_norm|_rope|_swiglu|_cross_entropy"
    others = {name for name in OPS.planners if not re.search(elsewhere, name)}
    assert {call[0] for calls in CALLS.values() for call in calls} == others


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
@pytest.mark.parametrize("case", CALLS)
def test_compiles(case, gpu):
    for call in CALLS[case]:
        assert compile_call(gpu, *call)


@pytest.mark.parametrize("n", [512, 1500, 4097, 50257])
def test_rows_of_any_length_move_in_16_byte_vectors(n):
    for call in softmax_calls(meta(2, 4, 512, n))[:2]:
        (kernel,) = compile_call(H100, *call)
        for access in ("ld", "st"):
            assert re.search(rf"{access}\.global\S*\.v4\.b32", kernel.asm["ptx"])


@pytest.mark.parametrize("n", [64, 197, 389, 512])
def test_rows_within_a_warp_never_pass_through_shared_memory(n):
    """They do when Triton gives the body, the edges and the mask layouts that disagree."""
    x = meta(2, 4, 37, n)
    for call in [*softmax_calls(x)[:2], ("_softmax", x, 1.0, 2, meta(37, n, dtype=torch.bool))]:
        (kernel,) = compile_call(H100, *call)
        assert kernel.metadata.shared == 0, call[0]
