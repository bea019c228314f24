"""Without a recipe: outputs and every gradient against fp64."""

from functools import partial

import experts_oracle as oracle
import pytest
import torch
from experts_oracle import GPT_OSS, assert_as_accurate_as_pytorch, on_device, results
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, assert_identical, randn

import steadfuse as sf
from steadfuse.runtime import planner
from steadfuse.runtime.platform import H100, INTERPRET


def check_linear(splits, spare, n, k, dtype=torch.bfloat16, transposed=False):
    groups = len(splits)
    x, bias = randn(sum(splits) + spare, k, dtype=dtype), randn(groups, n, dtype=dtype)
    assert_as_accurate_as_pytorch(
        lambda x, w, b: sf.grouped_linear(x, w, on_device(splits), b),
        lambda x, w, b: oracle.linear(x, w, splits, b),
        [x, oracle.weights(groups, n, k, dtype, transposed), bias],
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("splits", "spare", "n", "k"),
    [
        ([130, 0, 257], 9, 264, 136),  # Several tiles each way
        ([5, 0, 3], 0, 40, 24),  # Few rows
        ([70, 91], 200, 37, 21),  # Nothing aligned
        ([300], 0, 3, 1),  # Thin
    ],
)
def test_linear(splits, spare, n, k, transposed):
    check_linear(splits, spare, n, k, transposed=transposed)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes(dtype):
    check_linear([100, 61], 3, 72, 40, dtype)
    check_moe(90, 2, 2, 40, 24, GPT_OSS, dtype, bias=True)


@pytest.mark.parametrize(
    ("splits", "spare", "n", "k"),
    [([0, 0, 0], 0, 24, 24), ([0, 0], 7, 24, 24), ([3, 4], 1, 0, 24), ([3, 4], 1, 24, 0)],
)
def test_empty(splits, spare, n, k):
    check_linear(splits, spare, n, k)


def test_more_tiles_than_a_band():
    check_linear([2200, 1], 0, 264, 24)


@pytest.mark.uninterpreted
def test_more_tiles_than_programs():
    check_linear([2200, 1, *[0] * 290, 40], 0, 264, 24)
    check_linear([3, 2, 1] * 100, 0, 136, 24)
    check_linear([700, 0, 9000, 65] * 4, 0, 1032, 1096)


@pytest.mark.skipif(not INTERPRET, reason="a GPU has its own multiprocessors")
def test_each_program_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(planner, "gpu_of", lambda _: H100._replace(multiprocessors=2))
    check_linear([70, 0, 200, 1], 0, 264, 264)


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from([0, 1, 63, 64, 127, 128, 129, 200]), min_size=1, max_size=4),
    st.sampled_from([0, 1, 130]),
    st.sampled_from([24, 129, 136]),
    st.sampled_from([24, 65, 136]),
    st.booleans(),
)
def test_any_splits(splits, spare, n, k, transposed):
    check_linear(splits, spare, n, k, transposed=transposed)


FORMS = {
    "halves": (sf.SwiGLU(), 136),
    "odd halves": (sf.SwiGLU(), 21),
    "gpt-oss": (GPT_OSS, 136),
    "odd pairs": (GPT_OSS, 21),
    "runs of 4": (sf.SwiGLU(interleave=4), 40),
    "runs of 32": (sf.SwiGLU(interleave=32), 160),
    "runs of 64": (sf.SwiGLU(interleave=64), 192),
    "runs of 128": (sf.SwiGLU(interleave=128), 256),
}


@pytest.mark.parametrize("splits", [[150, 0, 61], [9, 0, 40]], ids=["many", "few"])
@pytest.mark.parametrize("form", FORMS)
def test_mlp(form, splits):
    (form, features), rows = FORMS[form], sum(splits) + 5
    odd = list(FORMS.values()).index((form, features)) % 2 == 1
    parameters = oracle.expert_parameters(3, 72, features, bias=True, transposed=odd)
    tensors = [randn(rows, 72, dtype=torch.bfloat16), randn(rows, dtype=torch.bfloat16)]
    if form.limit:
        oracle.coarse(tensors[0], *parameters[::2])
    calls = (partial(f, splits=splits, form=form) for f in (oracle.fused_mlp, oracle.mlp))
    assert_as_accurate_as_pytorch(*calls, tensors + parameters)


def check_moe(tokens, experts, k, hidden, features, form, dtype=torch.bfloat16, **kinds):
    index = oracle.choices(tokens, experts + 1, k)  # Some are skipped.
    tensors = [randn(tokens, hidden, dtype=dtype), randn(tokens, k, dtype=dtype)]
    tensors += oracle.expert_parameters(experts, hidden, features, dtype, **kinds)
    if form.limit:
        oracle.coarse(*tensors[::2])
    calls = (partial(f, index=index, form=form) for f in (oracle.fused_moe, oracle.moe))
    assert_as_accurate_as_pytorch(*calls, tensors)


@pytest.mark.parametrize(
    ("sizes", "form", "kinds"),
    [
        ((200, 3, 2, 136, 72), sf.SwiGLU(), {}),
        ((200, 3, 3, 72, 136), GPT_OSS, dict(bias=True, transposed=True)),
        ((40, 5, 4, 24, 24), sf.SwiGLU(), dict(bias=True)),  # Few rows
        ((33, 2, 1, 19, 5), GPT_OSS, dict(bias=True)),
        ((0, 2, 2, 24, 24), sf.SwiGLU(), dict(bias=True)),
        ((5, 2, 0, 24, 24), sf.SwiGLU(), {}),
    ],
)
def test_moe(sizes, form, kinds):
    check_moe(*sizes, form, **kinds)


def test_empty_groups_get_zeros_and_spare_rows_are_never_read():
    torch.full((1 << 20,), torch.nan, device=DEVICE)  # For the allocator to hand out again
    tensors = [randn(12, 24, dtype=torch.bfloat16), randn(12, dtype=torch.bfloat16)]
    tensors += oracle.expert_parameters(3, 24, 24, bias=True)
    call = partial(oracle.fused_mlp, splits=[5, 0, 3], form=GPT_OSS)
    expected = results(call, tensors)
    tensors[0][8:], tensors[1][8:] = torch.nan, torch.inf
    for parameter in tensors[2:]:
        parameter[1] = torch.nan
    got = results(call, tensors)
    assert_identical(got, expected)
    assert not any(t[8:].any() for t in got[:3])
    assert not any(t[1].any() for t in got[3:])


def test_a_nan_stays_in_its_group():
    x, weight = randn(200, 24, dtype=torch.bfloat16), oracle.weights(2, 24, 24)
    x[70] = torch.nan
    y, _, dw = results(lambda x, w: sf.grouped_linear(x, w, [70, 130]), [x, weight])
    assert y.isnan().any(1).nonzero().tolist() == [[70]]
    assert (dw[0].isfinite().all(), dw[1].isnan().all()) == (True, True)


@pytest.mark.parametrize(
    ("given_splits", "meant"), [([-4, 6, 1 << 40], [0, 6, 4]), ([11, 5, 5], [10, 0, 0])]
)
def test_splits_on_the_device_are_cut_down_to_what_fits(given_splits, meant):
    tensors = [randn(10, 24, dtype=torch.bfloat16), oracle.weights(3, 24, 24)]
    got = results(lambda x, w: sf.grouped_linear(x, w, on_device(given_splits)), tensors)
    assert_identical(got, results(lambda x, w: sf.grouped_linear(x, w, meant), tensors))


@pytest.mark.parametrize("skip", [3, -1, 1 << 40])
def test_a_skipped_choice_has_no_effect(skip):
    index = oracle.choices(20, 3, 2)
    index[::2, 0] = index[3] = 3
    tensors = [randn(20, 24), randn(20, 2), *oracle.expert_parameters(3, 24, 24, torch.float, True)]
    expected = results(partial(oracle.fused_moe, index=index, form=GPT_OSS), tensors)
    tensors[0][3], tensors[1][index == 3] = torch.nan, torch.nan
    got = results(
        partial(oracle.fused_moe, index=index.where(index < 3, skip), form=GPT_OSS), tensors
    )
    assert_identical(got, expected)
    assert not got[0][3].any()
    assert not got[2][index == 3].any()


@settings(max_examples=8)
@given(st.integers(0, 700), st.integers(1, 5), st.sampled_from([1, 7, 64, 65]))
def test_the_sort_is_stable(tokens, k, experts):
    index, weights = torch.randint(experts + 1, (tokens, k), device=DEVICE), randn(tokens, k)
    splits, sources, rows, scales = torch.ops.steadfuse._route(index, weights, experts)
    order = sorted(range(tokens * k), key=index.flatten().tolist().__getitem__)
    assert sources.tolist() == [pair // k for pair in order]
    assert scales.tolist() == weights.flatten()[order].tolist()
    assert splits.tolist() == [int((index == e).sum()) for e in range(experts)]
    kept = int(splits.sum())
    assert rows.flatten()[order].tolist() == [*range(kept), *[-1] * (len(order) - kept)]


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    rows = (1 << 21) + 300
    x = torch.zeros(rows, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[-200:], weight = randn(200, 1024), oracle.weights(2, 1024, 1024).requires_grad_()
    y = sf.grouped_linear(x, weight, [rows - 200, 200])
    (dw,) = torch.autograd.grad(y, weight, x)
    assert oracle.relative_error(y[-200:].detach(), x[-200:] @ weight[1].detach().T) < 0.005
    assert oracle.relative_error(dw[1], x[-200:].T @ x[-200:]) < 0.005
