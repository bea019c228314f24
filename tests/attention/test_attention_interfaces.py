"""Packed views, the vendors' wrapper, the helpers, and bad arguments."""

import pytest
import torch
from attention_oracle import check, cumulative, inputs
from support import BACKEND, DEVICE, LAYOUTS, PlannedCalls, assert_identical, coin, randn

import steadfuse as sf
from steadfuse.ops.attention import ops, planned, vendors
from steadfuse.ops.attention.problem import BHSD, Problem
from steadfuse.ops.attention.selection import Facts
from steadfuse.runtime.platform import H100

PACKINGS = {
    "bs3hd": ((2, 20, 3, 2, 16), lambda x: [t.squeeze(2) for t in sf.split_packed(x, [1] * 3, 2)]),
    "bsh3d": ((2, 20, 2, 48), lambda x: sf.split_packed(x, [16] * 3)),
    "grouped": ((2, 20, 8, 16), lambda x: sf.split_packed(x, [4, 2, 2], 2)),
    "flat": (
        (1, 20, 96),
        lambda x: [t.unflatten(2, (-1, 16)) for t in sf.split_packed(x, [64, 16, 16])],
    ),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_gradients_of_packed_views_are_never_joined(packing, monkeypatch):
    shape, split = PACKINGS[packing]
    x = randn(*shape, dtype=torch.bfloat16).requires_grad_()
    out = sf.attention(*(t.clone() for t in split(x)), causal=True)
    expected = torch.autograd.grad(out, x, out)
    out = sf.attention(*split(x), causal=True)
    monkeypatch.setattr(torch, "cat", None)
    got = torch.autograd.grad(out, x, out)
    assert_identical(got, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:, :, 0], x[:, :, 0], x[:, :, 0]),
        lambda x: (x[:, :, 0], x[:, :, 1], x[:, :, 1]),
        lambda x: (x[:, :, 2], x[:, :, 0], x[:, :, 1]),
        lambda x: (x[:, :, 0] * 2, *x[:, :, 1:].clone().unbind(2)),
        lambda x: (x[:, :9, 0], x[:, 3:, 1], x[:, 3:, 2]),
    ],
    ids=["the same", "k is v", "reordered", "kv packed", "with gaps"],
)
def test_any_views_of_one_tensor(views):
    x = randn(2, 20, 3, 2, 16).requires_grad_()
    outs = sf.attention(*views(x)), sf.attention(*(t.clone() for t in views(x)))
    torch.testing.assert_close(*(torch.autograd.grad(out, x, out) for out in outs))


@pytest.mark.compiler
def test_packed_views_are_read_in_place():
    with PlannedCalls() as recorder:
        sf.attention(*randn(2, 20, 2, 3, 16, dtype=torch.bfloat16).unbind(3))
    ((planner, args),) = recorder.calls
    assert len(planner.plan(planner.signature.describe(args), lambda _: H100).launches) == 1


class Sinkless:
    """Stands in for cuDNN: no sink, and an output laid out as q is."""

    def forward(self, qkv, settings, with_lse):
        out, lse, _ = planned.forward(*self.problem(qkv, settings))
        return torch.empty_like(qkv[0]).copy_(out), lse, []

    def backward(self, dout, qkv, settings, out, lse, state):
        assert out.stride() == torch.empty_like(qkv[0]).stride()
        details = lse.new_empty(0, *lse.shape)
        return planned._backward(
            dout, None, out, lse, details, False, *self.problem(qkv, settings)
        )[:3]

    def problem(self, qkv, settings):
        return Problem(*qkv, BHSD, BHSD, *settings[:2], False, settings[2])


@pytest.fixture
def stand_in_vendor(monkeypatch):
    monkeypatch.setitem(vendors.VENDORS, "flash", Sinkless())
    facts = Facts("nvidia", 80, flash=True, triton=True)
    monkeypatch.setattr(ops.selection, "facts_of", lambda _: facts)


@pytest.mark.usefixtures("stand_in_vendor")
@pytest.mark.parametrize("level", [0, 5, 20])
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_a_sink_on_top_of_a_backend_that_has_none(layout, level):
    call = inputs(2, (4, 2), 40, layout=layout) | {"sink": randn(4) + level, "causal": True}
    check(call | {"out_layout": "bshd"}, "flash")
    with torch.no_grad():
        results = [sf.attention(**call, backend=b) for b in ("flash", "reference")]
    torch.testing.assert_close(*results, atol=0.02, rtol=0.01)


@pytest.mark.usefixtures("stand_in_vendor")
def test_a_vendor_s_own_derivative_gets_a_gradient_laid_out_as_its_output(monkeypatch):
    seen, forward = [], Sinkless.forward

    def watched(*args):
        out, *rest = forward(*args)
        strides = out.stride()
        out.grad_fn.register_prehook(lambda grads: seen.append(grads[0].stride() == strides))
        return out, *rest

    monkeypatch.setattr(Sinkless, "forward", watched)
    call = inputs(2, (4, 2), 40)
    check(call, "flash")
    sf.attention(**call | {"q": call["q"].requires_grad_()}, backend="flash").sum().backward()
    assert seen == [True, True]


def compiled_and_eager(call, backend):
    torch.compiler.reset()

    def function(q, k, v, sink):
        return sf.attention(q, k, v, causal=True, sink=sink, backend=backend)

    leaves = [call[name].requires_grad_() for name in ("q", "k", "v", "sink")]
    for run in (torch.compile(function, fullgraph=True, dynamic=True, backend=BACKEND), function):
        out = run(*leaves)
        yield out, *torch.autograd.grad(out, leaves, out.detach())


@pytest.mark.uninterpreted
@pytest.mark.usefixtures("stand_in_vendor")
def test_the_sink_on_top_compiles():
    call = inputs(2, (4, 2), 40) | {"sink": randn(4)}
    torch.testing.assert_close(*compiled_and_eager(call, "flash"))


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_dynamo_traces_each_vendor_s_call(backend):
    torch.compiler.reset()
    qkv = [torch.empty(2, 2, 512, 64, dtype=torch.bfloat16, device="meta") for _ in "qkv"]
    forward = torch.compile(vendors.VENDORS[backend].forward, fullgraph=True, backend="eager")
    assert forward(qkv, (-1, 0, None), True)[1].shape == (2, 2, 512)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_vendors_compile(backend):
    call = inputs(2, (4, 2), 512, d=(64, 64)) | {"sink": randn(4)}
    torch.testing.assert_close(*compiled_and_eager(call, backend), atol=0.03, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash"])
@pytest.mark.parametrize("sink", [None, 0.0])
def test_a_vendor_takes_incoming_gradients_of_changing_strides(backend, sink):
    call = inputs(2, (4, 4), 512, d=(64, 64)) | {"sink": sink}
    out = sf.attention(**call | {"q": call["q"].requires_grad_()}, backend=backend)
    dout = torch.randn_like(out)
    douts = [dout, *(dout.transpose(i, 2).contiguous().transpose(i, 2) for i in (1, 3))]
    douts.append(LAYOUTS["unaligned"](dout))
    first, *others = (torch.autograd.grad(out, call["q"], d, retain_graph=True) for d in douts)
    torch.testing.assert_close(others, [first] * 3, atol=0.01, rtol=0.02)


@pytest.mark.uninterpreted
def test_the_forced_reference_has_a_second_derivative():
    call = inputs(1, (2, 2), 9, dtype=torch.float32) | {"sink": randn(2), "window": (2, 0)}
    check(call | {"mask": coin(9, 9, p=0.6)}, "reference")
    q = call["q"].requires_grad_()
    (dq,) = torch.autograd.grad(
        sf.attention(**call, backend="reference").sum(), q, create_graph=True
    )
    assert torch.autograd.grad(dq.square().sum(), q)[0].isfinite().all()


def test_gaps_are_given_for_both_sides():
    sums, slots = cumulative([3, 2]), cumulative([4, 4])
    options = {"cu_seqlens_q": sums, "cu_seqlens_kv": sums, "cu_seqlens_q_padded": slots}
    with pytest.raises(ValueError, match="go together"):
        sf.attention(**inputs(1, (2, 2), 8, layout="thd"), **options)


def test_autocast_joins_the_dtypes():
    q, k, v = randn(3, 1, 9, 2, 16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = sf.attention(q, k, v.bfloat16())
    assert_identical(got, sf.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_number_is_a_sink_for_every_head():
    call = inputs(1, (2, 2), 9)
    expected = sf.attention(**call, sink=torch.zeros(2, device=DEVICE))
    assert_identical(sf.attention(**call, sink=0), expected)


def test_alibi_slopes():
    assert sf.alibi_slopes(8).tolist() == [2.0**-k for k in range(1, 9)]
    assert sf.alibi_slopes(6).tolist() == [2.0**-k for k in (2, 4, 6, 8, 1, 3)]


def test_transpose_to_bhsd():
    tensors = [randn(5, 2, 3, 20, dtype=torch.bfloat16), None, coin(7, 2, 1, 300).view(torch.uint8)]
    tensors += [randn(3, 1, 2, n)[..., ::2] for n in range(8)]
    for layout, alignment in [("sbhd", 1), ("bshd", 16)]:
        with PlannedCalls() as recorder:
            got = sf.multi_tensor.transpose_to_bhsd(tensors, layout, alignment)
        assert len(recorder.calls) == 2
        assert got.pop(1) is None
        for result, x in zip(got, (x for x in tensors if x is not None), strict=True):
            expected = torch.einsum(f"{layout}->bhsd", x)
            assert result.is_contiguous()
            assert_identical(
                result, torch.nn.functional.pad(expected, (0, -x.shape[3] % alignment))
            )


def test_pad_last_dim():
    tensors = [randn(3, 8), randn(3, 5).T, randn(2, 2, 1, 2, 3), randn(9).to(torch.float8_e4m3fn)]
    got = sf.multi_tensor.pad_last_dim(tensors, 4)
    assert got[0] is tensors[0]
    for result, x in zip(got, tensors, strict=True):
        assert result.dtype == x.dtype
        assert_identical(result.float(), torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % 4)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"q": None}, TypeError, "q must be a tensor, got NoneType"),
        (lambda: {"k": randn(2, 9, 2, 32)}, TypeError, "k is torch.float32, but q is"),
        (lambda: {"v": randn(2, 8, 2, 32).bfloat16()}, ValueError, r"v \[2, 8, 2, 32\]"),
        (lambda: {"q": randn(2, 9, 3, 32).bfloat16()}, ValueError, "3 heads must be a positive"),
        (lambda: {"layout": "hbsd"}, ValueError, "layout must be one of"),
        (lambda: {"layout": "thd"}, ValueError, r"q must be \[tokens, heads, features\]"),
        (lambda: {"out_layout": "thd"}, ValueError, "cannot hold"),
        (lambda: {"causal": "yes"}, ValueError, "causal must be"),
        (lambda: {"causal": "top_left", "diagonal": "bottom_right"}, ValueError, "contradicts"),
        (lambda: {"window": 128}, TypeError, "window must be two integers"),
        (lambda: {"window": (-2, 0)}, ValueError, r"got \(-2, 0\)"),
        (lambda: {"sink": randn(3)}, ValueError, "each of 4 heads"),
        (lambda: {"sink": torch.zeros(4, device="meta")}, ValueError, "sink is on meta"),
        (lambda: {"scale": randn(1)}, TypeError, "scale must be a number"),
        (lambda: {"mask": randn(9, 9)}, TypeError, "mask must be bool"),
        (lambda: {"bias": randn(2, 9, 9)}, ValueError, r"bias of shape \[2, 9, 9\]"),
        (lambda: {"alibi_slopes": randn(4).requires_grad_()}, ValueError, "gets no gradient"),
        (lambda: {"dropout": 1}, ValueError, "less than 1, got 1"),
        (lambda: {"cu_seqlens_q": [0, 9, 18]}, TypeError, "cu_seqlens_q must be a tensor"),
        (lambda: {"cu_seqlens_q": cumulative([9])}, ValueError, "3 entries for 2 sequences"),
        (lambda: {"cu_seqlens_q_padded": cumulative([9, 9])}, ValueError, "is for the layout"),
        (lambda: {"backend": "fast"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    for function in (sf.attention, sf.explain_attention):
        with pytest.raises(error, match=message):
            function(**inputs(2, (4, 2), 9) | change())
