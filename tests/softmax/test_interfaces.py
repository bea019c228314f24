"""The eight ops and the module."""

import pytest
import torch
from oracle import check, hidden_entries
from support import DEVICE, FLOATS, coin, randn

import steadfuse as sf

ops = torch.ops.steadfuse


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "shape", "masked", "causal"),
    [
        ("scaled_softmax", (2, 3, 5, 37), False, False),
        ("scaled_masked_softmax", (2, 3, 5, 37), True, False),
        ("scaled_upper_triang_masked_softmax", (3, 21, 21), False, True),
        ("scaled_aligned_causal_masked_softmax", (2, 3, 5, 37), False, True),
        ("scaled_aligned_causal_masked_softmax", (2, 3, 9, 4), False, True),
    ],
)
def test_op_pairs(name, shape, masked, causal, dtype):
    def forward(x, scale, mask, causal, sink):
        return getattr(ops, f"{name}_forward")(x, *[mask] * masked, scale)

    x, dy = randn(2, *shape, dtype=dtype)
    mask = coin(2, 1, 5, 37) if masked else None
    y, dx = check(x, dy, forward, scale=0.3, mask=mask, causal=causal)
    assert torch.equal(getattr(ops, f"{name}_backward")(dy, y, 0.3), dx)


def test_keywords_and_a_tensor_scale():
    x = randn(1, 2, 3, 8)
    y = sf.softmax(x, 0.5)
    assert torch.equal(ops.scaled_softmax_forward(input=x, scale_factor=torch.tensor(0.5)), y)
    assert torch.equal(sf.softmax(x, torch.tensor(0.5)), y)
    assert torch.equal(sf.softmax(x, 2), sf.softmax(x, 2.0))
    dx = ops.scaled_softmax_backward(output_grad=x, softmax_results=y, scale_factor=0.5)
    assert torch.equal(dx, ops.scaled_softmax_backward(x, y, 0.5))


def test_a_learned_scale():
    x, dy = randn(2, 3, 40)
    scale = torch.tensor(0.7, device=DEVICE, requires_grad=True)
    ours, plain = sf.softmax(x, scale), (x * scale).softmax(-1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, scale, dy)) for y in (ours, plain)))


@pytest.mark.uninterpreted
def test_a_tensor_scale_compiles_once():
    x = randn(3, 40, dtype=torch.bfloat16)
    compiled = torch.compile(sf.softmax, fullgraph=True, backend="aot_eager")
    for scale, stance in [(0.5, "default"), (0.3, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            y = compiled(x, torch.tensor(scale))
        torch.testing.assert_close(y, sf.softmax(x, scale))


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize(
    ("mask_type", "causal"),
    [
        ("no_mask", False),
        ("padding", False),
        ("arbitrary", False),
        ("causal", "top_left"),
        ("padding_causal", "top_left"),
        ("causal_bottom_right", True),
        ("padding_causal_bottom_right", True),
    ],
)
def test_module_mask_types(mask_type, causal, with_mask):
    left_padding = torch.arange(12, device=DEVICE) < torch.tensor([0, 5], device=DEVICE)[:, None]
    given = left_padding.view(2, 1, 1, 12) if with_mask else None

    def module(x, scale, **_):
        return sf.nn.FusedScaleMaskSoftmax(None, True)(x, given, mask_type, scale)

    mask = None if mask_type == "no_mask" else given
    check(randn(2, 3, 8, 12), function=module, scale=0.5, mask=mask, causal=causal)


@pytest.mark.parametrize(
    ("slots", "real", "form"),
    [
        *(((8, 12), real, "padding") for real in [(2, 10), (8, 12), (6, 7), (8, 9)]),
        *(((8, 12), real, "triangle too") for real in [(2, 10), (6, 7)]),
        ((8, 12), (8, 9), "keys"),
        ((8, 12), (3, 12), "queries"),
        ((8, 8), (3, 8), "padding"),
        ((8, 8), (8, 5), "triangle too"),
        *(((8, 8), (5, 5), form) for form in ["padding", "keys", "expanded keys", "queries"]),
    ],
)
def test_a_padded_bottom_right_triangle_is_that_of_the_sequence_alone(slots, real, form):
    x = randn(1, 2, *slots)
    queries = torch.arange(slots[0], device=DEVICE)[:, None] >= real[0]
    keys = torch.arange(slots[1], device=DEVICE) >= real[1]
    masks = {"keys": keys, "expanded keys": keys.expand(slots), "queries": queries}
    mask = masks.get(form, queries | keys)
    if form == "triangle too":
        mask[: real[0], : real[1]] = hidden_entries(real, causal=True)
    y = sf.nn.FusedScaleMaskSoftmax()(x, mask, "padding_causal_bottom_right")
    alone = sf.softmax(x[..., : real[0], : real[1]], causal=True)
    torch.testing.assert_close(y[..., : real[0], : real[1]], alone)


def test_the_module_stores_nothing():
    assert not sf.nn.FusedScaleMaskSoftmax().state_dict()
