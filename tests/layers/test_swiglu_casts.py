"""The activation and its gradient, cast as they are made."""

import pytest
import torch
from against import results
from support import BACKEND, DEVICE, randn

import steadfuse as sf
from steadfuse.ops.linear.gated import gated_mlp
from steadfuse.ops.quant.recipes import NAMED


def mlp_of(name, fused, frozen=()):
    torch.manual_seed(1)
    sizes, recipe = [(24, 80), (24, 80), (80, 24)], NAMED[name]
    layers = [sf.nn.Linear(*size, False, DEVICE, recipe=recipe) for size in sizes]
    for i in frozen:
        layers[i].requires_grad_(False)

    def mlp(x):
        cast, weights = (
            sf.rms_norm(x, None, recipe=recipe),
            tuple([layer.weight for layer in layers]),
        )
        if fused:
            return gated_mlp(cast, weights, tuple([layer.settings() for layer in layers]))
        return layers[2](sf.swiglu(layers[0](cast), layers[1](cast)))

    return mlp, layers


def assert_near(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= 0.005 * b.norm()  # A last bit moves a few values.


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("current", ()),
        ("delayed", ()),
        pytest.param("delayed", (0, 1), marks=pytest.mark.uninterpreted),
        pytest.param("current", (2,), marks=pytest.mark.uninterpreted),
    ],
)
def test_it_is_three_linear_layers(name, frozen):
    def steps(fused):
        mlp, layers = mlp_of(name, fused, frozen)
        for _ in range(2):
            x = randn(2, 35, 24).requires_grad_()
            (y := mlp(x)).square().sum().backward()
        state = [layer.scaling.amax for layer in layers if layer.scaling]
        return [
            y,
            x.grad,
            *(layer.weight.grad for layer in layers if layer.weight.requires_grad),
            *state,
        ]

    assert_near(steps(True), steps(False))


def test_no_tokens():
    y, dx = results(mlp_of("current", True)[0], [randn(0, 24)])
    assert y.shape == dx.shape == (0, 24)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("name", ["current", "delayed"])
def test_it_compiles(name):
    torch.compiler.reset()
    x, compiled = (
        randn(9, 24),
        torch.compile(mlp_of(name, True)[0], fullgraph=True, backend=BACKEND),
    )
    assert_near(results(compiled, [x]), results(mlp_of(name, True)[0], [x]))
