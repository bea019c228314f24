"""The gated activation by itself."""

from functools import partial

import pytest
import torch
from against import assert_follows
from support import DEVICE, FLOATS, randn

import steadfuse as sf
from steadfuse.ops.linear.gated import down_projection


def plain(z, form):
    n = z.shape[-1] // 2
    pairs = z.unflatten(-1, (-1, 2, form.interleave or n))
    gate, up = (x.flatten(-2) for x in pairs.unbind(-2))
    if form.limit:  # As the gradient goes, a value at the limit is within it.
        gate, up = (x.where(x <= form.limit, form.limit) for x in (gate, up))
        up = up.where(up >= -form.limit, -form.limit)
    return gate * (form.alpha * gate).sigmoid() * (up + form.offset)


@pytest.mark.parametrize("shape", [(3, 5, 264), (9, 7), (1, 2, 1, 2, 8)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_two_tensors(dtype, shape):
    tensors = (randn(2, *shape) * 4).to(dtype)
    assert_follows(sf.swiglu, lambda gate, up: torch.nn.functional.silu(gate) * up, tensors)


@pytest.mark.parametrize(
    ("form", "features"),
    [
        (sf.SwiGLU(), 264),
        (sf.SwiGLU(), 5),
        (sf.SwiGLU(interleave=1, alpha=1.702, limit=7.0, offset=1.0), 300),
        (sf.SwiGLU(interleave=32), 288),
        (sf.SwiGLU(interleave=128), 384),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_tensor(dtype, form, features):
    z = (randn(11, 2 * features) * 5).to(dtype)
    assert_follows(partial(sf.swiglu, activation=form), partial(plain, form=form), [z])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_projection_that_makes_the_activation_again(dtype):
    def plainly(gate, up, weight):
        return (torch.nn.functional.silu(gate) * up) @ weight.T

    assert_follows(
        down_projection, plainly, [*randn(2, 3, 5, 40).to(dtype), randn(9, 40).to(dtype)]
    )


def test_extremes_stay_finite():
    gate = torch.tensor([-1e30, -100, 0, 100, 1e30], device=DEVICE).bfloat16().requires_grad_()
    y = sf.swiglu(gate, torch.ones_like(gate))
    torch.testing.assert_close(y, gate.relu())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), gate)[0], (gate.sign() + 1) / 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sf.swiglu(x[:, :5]), r"2 \* features"),
        (lambda x: sf.swiglu(x, x[:1]), "up has shape"),
        (lambda x: sf.swiglu(x, activation=sf.SwiGLU(interleave=4)), "must divide the 6"),
        (lambda x: sf.swiglu(x, x, activation=sf.SwiGLU(interleave=1)), "in one tensor"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(2, 12))
