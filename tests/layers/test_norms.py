"""RMSNorm and LayerNorm."""

from functools import partial

import pytest
import torch
from against import assert_follows, results
from support import BACKEND, DEVICE, FLOATS, assert_identical, randn
from torch.nn import functional

import steadfuse as sf
from steadfuse.ops.norm import tiles
from steadfuse.ops.quant.recipes import NAMED


def plain_rms(x, weight, eps=1e-5):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


def plain_layer(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


NORMS = {"rms": (sf.rms_norm, plain_rms, 1), "layer": (sf.layer_norm, plain_layer, 2)}
SLOW = pytest.mark.uninterpreted
# Narrow rows, odd ones, many dimensions, the longest that is held, and several turns of a program
SHAPES = [(5, 7, 64), (9, 3), (3, 1001), (1, 1, 2, 3, 24)]
SHAPES += [pytest.param(n, marks=SLOW) for n in [(2, 16384), (2, 20001), (1203, 2880), (9001, 128)]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_values(name, dtype, shape):
    ours, plain, vectors = NORMS[name]
    x = (randn(*shape) * 3 + 1).to(dtype)
    assert_follows(ours, plain, [x, *randn(vectors, shape[-1], dtype=dtype)])


@pytest.mark.parametrize("n", [72, pytest.param(16392, marks=SLOW)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_residual_is_the_norm_of_the_sum(name, dtype, n):
    ours, _, vectors = NORMS[name]
    tensors = [randn(3, n, dtype=torch.bfloat16), randn(3, n, dtype=dtype), *randn(vectors, n)]
    got = results(lambda x, r, *p: ours(x, *p, residual=r), tensors)
    expected = results(lambda x, r, *p: (ours(total := x + r, *p), total), tensors)
    assert_identical(got[1], expected[1])
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)


def test_rows_that_are_not_held(monkeypatch):
    for table in ("FORWARD", "CENTRED_BACKWARD"):
        monkeypatch.setattr(tiles, table, {32: tiles.Tile(1, 16, 4, 1)})
    assert_follows(sf.layer_norm, plain_layer, [randn(5, 41), *randn(2, 41)])


def test_either_result_may_go_unused():
    tensors = [randn(3, 16), randn(3, 16), randn(16)]
    got = results(lambda x, r, w: sf.rms_norm(x, w, residual=r)[0], tensors)
    torch.testing.assert_close(got, results(lambda x, r, w: plain_rms(x + r, w), tensors))
    got = results(lambda x, r: sf.rms_norm(x, None, residual=r)[1], tensors[:2])
    assert_identical(got, results(torch.add, tensors[:2]))


def test_two_branches_share_an_incoming_gradient():
    def block(norm, x, weight):
        return x + norm(x.sin(), weight)

    tensors = [randn(4, 40), randn(40)]
    assert_follows(partial(block, sf.rms_norm), partial(block, plain_rms), tensors)


def test_a_large_mean_leaves_the_variance_alone():
    assert_follows(sf.layer_norm, plain_layer, [randn(64, 100) + 1000, *randn(2, 100)])


def test_zero_centred_gamma_is_added_in_fp32():
    x, weight = randn(4, 32), torch.full((32,), 2.0**-10, device=DEVICE).bfloat16()
    got = sf.rms_norm(x, weight, zero_centered_gamma=True)
    torch.testing.assert_close(got, plain_rms(x, 1 + 2.0**-10))


def test_heads_of_a_packed_projection():
    qkv, weight = randn(2, 5, 6, 16), randn(16)
    assert_identical(sf.rms_norm(qkv[:, :, :4], weight), sf.rms_norm(qkv[:, :, :4].clone(), weight))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(524289, 4096, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    weight, last = randn(4096, dtype=torch.bfloat16), x[-1:].detach().requires_grad_()
    y, alone = sf.rms_norm(x, weight), sf.rms_norm(last, weight)
    assert_identical(y[-1:], alone)
    assert_identical(
        torch.autograd.grad(y, x, y)[0][-1:], torch.autograd.grad(alone, last, alone)[0]
    )


@pytest.mark.parametrize("shape", [24, (3, 8)], ids=str)
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_modules_take_pytorchs_state(name, affine, shape):
    ours, plain = (
        getattr(space, name)(shape, 1e-3, affine, device=DEVICE) for space in (sf.nn, torch.nn)
    )
    assert_identical(ours.state_dict(), plain.state_dict())
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(plain.state_dict() | {"_extra_state": None})
    x, residual = randn(2, 5, *plain.normalized_shape)
    torch.testing.assert_close(ours(x), plain(x))
    torch.testing.assert_close(ours(x, residual), (plain(x + residual), x + residual))


def test_transformer_engines_keywords():
    options = dict(zero_centered_gamma=True, sequence_parallel=True, params_dtype=torch.float16)
    module = sf.nn.LayerNorm(8, device=DEVICE, **options)
    assert all(
        p.sequence_parallel and p.dtype == torch.half and not p.any() for p in module.parameters()
    )
    x = randn(3, 8)
    torch.testing.assert_close(module(x), functional.layer_norm(x, (8,)))


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("norm", ["rms", pytest.param("layer", marks=SLOW)])
def test_a_quantized_result_trains_a_layer_as_its_own_cast_would(norm, name):
    (function, _, vectors), recipe = NORMS[norm], NAMED[name]

    def block(fused, x, residual, weight, *parameters):
        layer = sf.nn.Linear(136, 24, False, DEVICE, recipe=recipe)
        y, total = function(x, *parameters, residual=residual, recipe=recipe if fused else None)
        return torch.func.functional_call(layer, {"weight": weight}, (y,)), total

    tensors = [*randn(2, 3, 23, 136), randn(24, 136), *randn(vectors, 136)]
    for got, expected in zip(
        *(results(partial(block, f), tensors) for f in (True, False)), strict=True
    ):
        assert (got - expected).norm() <= 0.004 * expected.norm()  # A last bit moves a few values.


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("n", [24, 131])
def test_a_quantized_result_is_rounded_once(name, n):
    x, weight, bias = randn(70, n, dtype=torch.bfloat16), randn(n), randn(n) + 9
    with torch.no_grad():
        got = sf.layer_norm(x, weight, bias, recipe=NAMED[name])
    expected = sf.quant.quantize(sf.layer_norm(x.float(), weight, bias), NAMED[name]).dequantize()
    assert got.shape == x.shape
    assert (got.dequantize(torch.float32) - expected).norm() < 0.003 * expected.norm()


@SLOW
def test_a_quantized_result_compiles():
    norm, layer = (
        sf.nn.RMSNorm(32, device=DEVICE),
        sf.nn.Linear(32, 16, device=DEVICE, recipe=NAMED["current"]),
    )

    def block(x):
        return layer(norm(x, recipe=layer.recipe))

    compiled, x = torch.compile(block, fullgraph=True, backend=BACKEND), randn(2, 9, 32)
    torch.testing.assert_close(results(compiled, [x]), results(block, [x]))


def test_a_layer_refuses_a_cast_that_it_cannot_use():
    x, recipe = randn(4, 16), NAMED["current"]
    for other in (None, NAMED["block"]):
        with pytest.raises(ValueError, match="another recipe"):
            sf.nn.Linear(16, 8, device=DEVICE, recipe=other)(sf.rms_norm(x, None, recipe=recipe))
    with torch.no_grad():
        rowwise = sf.rms_norm(x, None, recipe=recipe)
    with pytest.raises(ValueError, match="gradients off"):
        sf.nn.Linear(16, 8, device=DEVICE, recipe=recipe)(rowwise)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: sf.rms_norm(x, x[0, :3]),
            ValueError,
            r"weight must have shape \[8\], got \[3\]",
        ),
        (lambda x: sf.rms_norm(x, [1.0]), TypeError, "weight must be a tensor"),
        (lambda x: sf.rms_norm(x.double(), None), TypeError, "x must be float16"),
        (lambda x: sf.rms_norm(x[0, 0], None), ValueError, "at least one dimension"),
        (lambda x: sf.rms_norm(x, None, -1), ValueError, "eps"),
        (lambda x: sf.rms_norm(x, None, residual=x[:1]), ValueError, "residual must have shape"),
        (lambda x: sf.layer_norm(x, None, 1e-5), TypeError, "bias must be a tensor"),
        (lambda x: sf.nn.RMSNorm(4)(x), ValueError, r"input must be \[..., 4\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 8))
