"""Inputs on which fused softmaxes are known to go wrong."""

import pytest
import torch
from oracle import check, plain_softmax, with_gradients
from support import DEVICE, FLOATS, coin, randn

import steadfuse as sf

HELD_AND_STREAMED = [32, 2051, 40000]


@pytest.mark.parametrize("n", HELD_AND_STREAMED)
@pytest.mark.parametrize("with_sink", [False, True])
def test_a_fully_masked_row_is_zero(n, with_sink):
    mask = coin(1, 1, 3, n)
    mask[..., 1, :] = True
    x = randn(1, 2, 3, n, dtype=torch.bfloat16)
    y, dx, *_ = check(x, mask=mask, sink=randn(2) if with_sink else None)
    assert not y[:, :, 1].any()
    assert not dx[:, :, 1].any()


@pytest.mark.parametrize("n", HELD_AND_STREAMED)
def test_a_row_of_minus_infinity_is_zero(n):
    assert not sf.softmax(torch.full((2, n), -torch.inf, device=DEVICE)).any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_visible_scores_below_minus_ten_thousand(dtype):
    x = torch.tensor([[-20480.0, -20480.0, 5.0, -30720.0]], dtype=dtype, device=DEVICE)
    mask = torch.tensor([False, False, True, False], device=DEVICE)
    assert sf.softmax(x, mask=mask).tolist() == [[0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("n", HELD_AND_STREAMED)
def test_huge_scores_with_an_inexact_scale(n):
    x = 1e30 * randn(3, n)
    assert torch.equal(sf.softmax(x, 0.3), (x == x.amax(-1, keepdim=True)).float())


def test_the_scale_is_not_rounded_to_16_bits():
    x = torch.tensor([[200.0, 0.0]], dtype=torch.bfloat16, device=DEVICE)
    scale = 0.2509  # As a bfloat16 it is 0.25, which would be 20% off.
    exact = (x.double() * scale).softmax(-1)
    torch.testing.assert_close(sf.softmax(x, scale).double(), exact, rtol=2**-8, atol=0)


def test_the_sinks_gradient_in_long_bfloat16_rows():
    x, sink = randn(1, 2, 8, 4096, dtype=torch.bfloat16), 0.1 * randn(2)
    dy = (randn(*x.shape) + 1).bfloat16()
    ours = with_gradients(sf.softmax, x, dy, sink)[2]
    exact = with_gradients(plain_softmax, x.double(), dy.double(), sink.double())[2]
    torch.testing.assert_close(ours.double(), exact, rtol=0.01, atol=0)


def test_extreme_sinks():
    x = randn(1, 3, 2, 40)
    y = sf.softmax(x, sink=torch.tensor([-torch.inf, -1e30, 1e30], device=DEVICE))
    torch.testing.assert_close(y[:, :2], x[:, :2].softmax(-1))
    assert not y[:, 2].any()


@pytest.mark.parametrize("n", HELD_AND_STREAMED)
def test_hidden_scores_may_hold_anything(n):
    x, dy, mask = randn(5, n), randn(5, n), coin(5, n)
    future = torch.ones_like(mask).triu(1)
    settings = {"mask": mask, "causal": "top_left"}
    clean = with_gradients(sf.softmax, x, dy, **settings)
    x, dy = x.masked_fill(mask | future, torch.nan), dy.masked_fill(future, torch.inf)
    assert all(map(torch.equal, with_gradients(sf.softmax, x, dy, **settings), clean))


@pytest.mark.parametrize("n", HELD_AND_STREAMED)
@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_shows_in_its_own_row(bad, n):
    """Loss scalers look for NaN."""
    x = randn(3, n)
    x[1, 5] = bad
    x[2] = torch.nan
    assert sf.softmax(x).isnan().any(-1).tolist() == [False, True, True]


def test_any_nonzero_mask_byte_hides():
    mask = torch.tensor([0, 1, 2, 255], dtype=torch.uint8, device=DEVICE)
    assert sf.softmax(randn(4), mask=mask).tolist() == [1, 0, 0, 0]


def test_autocast_keeps_the_dtype():
    x = randn(4, 40, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(sf.softmax(x.float()).bfloat16(), sf.softmax(x))


@pytest.mark.gpu
def test_more_than_2_to_the_32_scores():
    if torch.cuda.get_device_properties(DEVICE).total_memory < 64 << 30:
        pytest.skip("needs 64 GiB of GPU memory")
    for shape in [(2**20 + 3, 4096), (2**31 + 5, 2)]:  # The second has 2^31 rows as well.
        x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_()
        y = sf.softmax(x)
        assert torch.equal(y[-4:], sf.softmax(x[-4:].clone()))
        torch.testing.assert_close(y[-4:].float().sum(-1).cpu(), torch.ones(4), rtol=0.01, atol=0)
        backward = torch.ops.steadfuse.scaled_softmax_backward
        dx = backward(x[None, None], y[None, None], 1.0)[..., -4:, :].clone()
        assert torch.equal(
            dx, backward(x[None, None, -4:].clone(), y[None, None, -4:].clone(), 1.0)
        )
        del x, y
        torch.cuda.empty_cache()
