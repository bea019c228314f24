"""Inputs that have broken other attention libraries."""

import pytest
import torch
from attention_oracle import check, cumulative, inputs, written_out
from support import DEVICE, assert_identical, randn
from torch.utils.checkpoint import checkpoint

import steadfuse as sf


def gradients(call, names="qkv"):
    call = call | {name: call[name].detach().requires_grad_() for name in names}
    out = sf.attention(**call)
    return [out.detach(), *torch.autograd.grad(out, [call[name] for name in names], out.detach())]


@pytest.mark.parametrize("level", [0, 20])
def test_a_sink_over_unequal_packed_sequences(level):
    call = inputs(1, (2, 1), 97, d=(64, 192), layout="thd")
    lengths = cumulative([5, 70, 22])
    options = {"cu_seqlens_q": lengths, "cu_seqlens_kv": lengths, "sink": randn(2) + level}
    got = check(call | options | {"causal": True})
    assert got["dsink"].all()
    assert (got["out"].abs().max() < 1e-3) == (level == 20)


@pytest.mark.parametrize("bias", [False, True])
def test_padding_is_never_read_and_gets_zeros(bias):
    call = inputs(1, (2, 2), 23, layout="thd") | {"sink": randn(2)}
    call |= {"cu_seqlens_q": cumulative([9, 8]), "cu_seqlens_q_padded": cumulative([12, 8])}
    call |= {"bias": randn(23, 23)} if bias else {}
    names = ["q", "k", "v", "sink", *["bias"] * bias]
    expected = gradients(call, names)
    padding = [9, 10, 11, 20, 21, 22]
    for name in "qkv":
        call[name][padding] = torch.nan
    got = gradients(call, names)
    assert_identical(got, expected)
    assert not any(x[padding].any() for x in got[:4])


@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_masked_loss_on_the_log_sum_exp(backend):
    """The gradient that it gives the padding's -inf is NaN."""
    call = inputs(2, (2, 2), 9, dtype=torch.float32) | {"cu_seqlens_q": cumulative([5, 9])}
    leaves = [call[name].requires_grad_() for name in "qk"]
    _, lse = sf.attention(**call, return_lse=True, backend=backend)
    real = lse.isfinite()
    losses = lse.square().where(real, 0).sum(), lse[real].square().sum()
    assert_identical(*(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses))


def test_one_sequence_cannot_spoil_another():
    call = inputs(1, (2, 2), 12, layout="thd") | {"cu_seqlens_q": cumulative([5, 7])}
    expected = gradients(call)
    call["q"][:5] = call["k"][:5] = torch.randn(()) * 100
    assert_identical([x[5:] for x in gradients(call)], [x[5:] for x in expected])


@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_row_that_a_bias_hides_whole(hidden):
    """Short of infinity, the bias rounds the row's scores, and at most to a uniform softmax."""
    call = inputs(1, (1, 1), 8)
    call["q"][:, 3] = 0
    bias = torch.zeros(8, 8, device=DEVICE)
    bias[3] = hidden
    shifted = gradients(call | {"bias": bias})
    mask = {"mask": bias != 0} if hidden == -torch.inf else {}
    torch.testing.assert_close(shifted, gradients(call | mask), atol=0.02, rtol=0.02)


def test_fp32_weights_under_a_large_sink_are_as_exact_as_pytorchs():
    """exp2(x * log2(e)) would be 1.4 times as far off."""
    call = inputs(1, (2, 2), 200, dtype=torch.float32) | {"scale": 0.05, "window": (5, 0)}
    call["sink"] = randn(2) + 20

    def dv(function, dtype):
        tensors = {name: call[name].to(dtype).requires_grad_() for name in "qkv"}
        return torch.autograd.grad(function(call | tensors), tensors["v"], call["q"].to(dtype))[0]

    exact, plain = (dv(lambda c: written_out(c)[0], t) for t in (torch.float64, torch.float32))
    ours = dv(lambda c: sf.attention(**c), torch.float32)
    assert (ours - exact).norm() < 1.2 * (plain - exact).norm()


def test_scores_far_below_zero_in_a_part_filled_tile():
    call = inputs(1, (1, 1), 70, d=(64, 64))
    call["q"][..., 0], call["k"][..., 0] = 1, -960
    assert all(x.isfinite().all() for x in gradients(call))


@pytest.mark.parametrize(
    "sums", [[0, 50, 10**9], [-7, 20, -(2**31)], [40, 10, 30], [2**31 - 1, 0, 2**31 - 1]]
)
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_no_cu_seqlens_leads_outside_a_tensor(sums, layout):
    """Everything around the inputs is NaN."""
    call = inputs(1 if layout == "thd" else 2, (2, 2), 60, layout=layout)
    for name in "qkv":
        around = torch.full((3, *call[name].shape), torch.nan, dtype=torch.bfloat16, device=DEVICE)
        call[name] = around[1].copy_(call[name])
    call |= {"cu_seqlens_q": torch.tensor(sums, dtype=torch.int32, device=DEVICE)}
    out, *_ = gradients(call | {"bias": randn(60)}, ["q", "k", "v", "bias"])
    assert out.shape == call["q"].shape
    assert layout == "thd" or out.isfinite().all()  # Unsorted sums may leave rows unwritten.


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_replays_under_checkpointing(reentrant):
    q, k, v = (randn(1, 40, 2, 16).requires_grad_() for _ in range(3))

    def run(wrap):
        torch.manual_seed(5)
        q.grad = None
        out = wrap(lambda *qkv: sf.attention(*qkv, dropout=0.5), q, k, v)
        torch.rand(3, device=DEVICE)
        out.square().sum().backward()
        return out, q.grad

    plain = run(lambda function, *args: function(*args))
    assert_identical(run(lambda *args: checkpoint(*args, use_reentrant=reentrant)), plain)
    assert not torch.equal(sf.attention(q, k, v, dropout=0.5), plain[0])


def test_dropout_is_unbiased_and_independent():
    q = torch.zeros(2, 3, 128, 128, dtype=torch.float16, device=DEVICE)
    v = torch.eye(128, device=DEVICE).half().expand_as(q)
    weights = sf.attention(q, q, v, layout="bhsd", dropout=0.25).float() * 128
    assert weights.mean().item() == pytest.approx(1, abs=0.01)
    centred = (weights - 1) / weights.std()
    for dim in range(4):
        assert abs((centred * centred.roll(1, dim)).mean()) < 0.015
    assert abs((centred * centred.mT).mean()) < 0.025  # With the diagonal's 1 / 128


@pytest.mark.gpu
def test_dropout_is_fresh_in_each_replay_of_a_graph():
    call = inputs(1, (2, 2), 64) | {"dropout": 0.5}
    sf.attention(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sf.attention(**call)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_in_linear_memory():
    tokens = 2**21 + 70
    x = torch.randn(1, tokens, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    call = {"q": x, "k": x[:, :, :1], "v": x[:, :, 1:2], "window": (30, 0)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    whole = [x[:, -100:].clone() for x in gradients(call)]
    assert torch.cuda.max_memory_allocated() - before < 2.5 * x.nbytes
    alone = gradients(call | {name: call[name][:, -200:] for name in "qkv"})
    torch.testing.assert_close(whole, [x[:, -100:] for x in alone], atol=0.1, rtol=0.05)


@pytest.mark.gpu
def test_more_tiles_than_one_block_of_the_schedule():
    lengths = torch.randint(0, 200, (700,)).tolist()
    sums = cumulative(lengths)
    call = inputs(1, (2, 1), sum(lengths), layout="thd")
    check(call | {"cu_seqlens_q": sums, "cu_seqlens_kv": sums, "causal": True})


@pytest.mark.uninterpreted
def test_the_sink_is_that_of_gpt_oss():
    model = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    call = inputs(2, (4, 2), 30, layout="bhsd", dtype=torch.float32)
    layer = torch.nn.Module().eval()
    layer.sinks, layer.num_key_value_groups = randn(4) + 2, 2
    behind = (torch.arange(30)[:, None] - torch.arange(30)).to(DEVICE)
    mask = torch.where((behind >= 0) & (behind < 8), 0, -torch.inf)[None, None]
    expected, _ = model.eager_attention_forward(layer, *map(call.get, "qkv"), mask, scaling=0.2)
    got = sf.attention(**call, window=(7, 0), sink=layer.sinks, scale=0.2, out_layout="bshd")
    torch.testing.assert_close(got, expected)
