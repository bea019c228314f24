"""With a recipe: the products are those of each group's own casts."""

from functools import partial

import experts_oracle as oracle
import pytest
import torch
from experts_oracle import GPT_OSS, on_device, relative_error, results
from support import DEVICE, assert_identical, randn

import steadfuse as sf
from steadfuse.ops.grouped.tiles import NARROW_TERMS
from steadfuse.ops.quant.recipes import NAMED

RECIPES = {name: recipe for name, recipe in NAMED.items() if name != "delayed"} | {
    "square inputs": sf.quant.BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1)
}
SLOW = pytest.mark.uninterpreted
# Without a history, "delayed" is "current".
MEASURED = ["current", "per-row", "block", pytest.param("mxfp8", marks=SLOW)]


def rounded(x, recipe, role, columnwise):
    q = sf.quant.quantize(x, recipe, role=role, rowwise=not columnwise, columnwise=columnwise)
    return q.dequantize(torch.float32).double()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_each_product_is_of_the_right_usages(name, transposed):
    recipe, splits, n, k = RECIPES[name], [131, 0, 40], 136, 139
    x = randn(175, k) * 2 ** randn(175, 1) * 2 ** randn(k)
    weight = oracle.weights(3, n, k, transposed=transposed) * 4 ** randn(3, 1, 1).bfloat16()
    tensors = [t.bfloat16().requires_grad_() for t in (x, weight, randn(3, n))]
    (x, weight, bias), dy = tensors, (randn(175, n) * 2 ** randn(175, 1)).bfloat16()
    y = sf.grouped_linear(x, weight, on_device(splits), bias, recipe=recipe)
    dx, dw, db = torch.autograd.grad(y, tensors, dy)
    assert dw.stride() == weight.stride()
    assert not any(t.any() for t in (y[171:], dx[171:], dw[1], db[1]))
    with torch.no_grad():
        for g, rows in [(0, slice(131)), (2, slice(131, 171))]:
            xq, wq, dyq = (
                partial(rounded, t, recipe, role)
                for t, role in [(x[rows], "input"), (weight[g], "weight"), (dy[rows], "gradient")]
            )
            assert relative_error(y[rows], xq(False) @ wq(False).T + bias[g]) < 0.004
            assert relative_error(dx[rows], dyq(False) @ wq(True)) < 0.004
            assert relative_error(dw[g], dyq(True).T @ xq(True)) < 0.004
            assert relative_error(db[g], dy[rows].double().sum(0)) < 0.004


@pytest.mark.parametrize("name", ["current", pytest.param("per-row", marks=SLOW)])
def test_long_sums_of_one_sign_lose_little(name):
    """Hopper's narrow sums would stop growing. Both sides of the threshold are here."""
    splits = [NARROW_TERMS, 40_000 if DEVICE.type == "cuda" else NARROW_TERMS + 4]
    x, dy = (torch.rand(sum(splits), 16, device=DEVICE) for _ in range(2))
    weight, recipe = oracle.weights(2, 16, 16, torch.float32).requires_grad_(), RECIPES[name]
    (dw,) = torch.autograd.grad(sf.grouped_linear(x, weight, splits, recipe=recipe), weight, dy)
    for got, a, b, allowed in zip(
        dw, dy.split(splits), x.split(splits), (0.025, 0.002), strict=True
    ):
        left, right = rounded(a, recipe, "gradient", True), rounded(b, recipe, "input", True)
        assert relative_error(got, left.T @ right) < allowed


@pytest.mark.gpu
@pytest.mark.parametrize("n", [NARROW_TERMS, 4096])
def test_so_do_those_of_the_input_s_gradient(n):
    x, recipe = randn(40, 16).requires_grad_(), RECIPES["current"]
    weight, dy = torch.rand(1, n, 16, device=DEVICE), torch.rand(40, n, device=DEVICE)
    (dx,) = torch.autograd.grad(sf.grouped_linear(x, weight, [40], recipe=recipe), x, dy)
    exact = rounded(dy, recipe, "gradient", False) @ rounded(weight[0], recipe, "weight", True)
    assert relative_error(dx, exact) < 0.025


def unfused(x, scale, w1, w2, b1, b2, *, splits, form, recipe):
    z = sf.grouped_linear(x, w1, splits, b1, recipe=recipe)
    h = (scale[:, None] * oracle.activate(z.float(), form)).to(x.dtype)
    bias = oracle.each_group(lambda g, s: s * b2[g], scale[:, None], splits)
    return sf.grouped_linear(h, w2, splits, recipe=recipe) + bias


@pytest.mark.parametrize("form", [sf.SwiGLU(), GPT_OSS], ids=["halves", "gpt-oss"])
@pytest.mark.parametrize(
    ("name", "features"),
    # Under one scale for each tensor, whole vectors of features are cast as they are made.
    [
        ("current", 80),
        pytest.param("current", 72, marks=SLOW),
        ("per-row", 72),
        ("block", 72),
        pytest.param("mxfp8", 72, marks=SLOW),
    ],
)
def test_the_mlp_is_two_linear_layers(name, features, form):
    tensors = [randn(150, 40), randn(150)]
    tensors += oracle.expert_parameters(3, 40, features, torch.float32, True, form == GPT_OSS)
    options = dict(splits=[130, 0, 17], form=form, recipe=RECIPES[name])
    got, expected = (results(partial(f, **options), tensors) for f in (oracle.fused_mlp, unfused))
    # A last bit can move a few values to their neighbour in FP8.
    assert max(map(relative_error, got, expected)) < 0.005


@pytest.mark.parametrize("name", MEASURED)
def test_moe_is_the_mlp_of_its_sorted_rows(name):
    index = torch.randint(4, (150, 1), device=DEVICE)
    order = index[:, 0].argsort(stable=True)
    x, routing = randn(150, 40, dtype=torch.bfloat16), randn(150, 1, dtype=torch.bfloat16)
    x[index[:, 0] == 3] = 1e30  # Skipped, so that it must not reach a scale
    parameters, options = (
        oracle.expert_parameters(3, 40, 32),
        dict(form=GPT_OSS, recipe=NAMED[name]),
    )

    def sorted_mlp(x, routing, *parameters):
        splits = index[:, 0].bincount()[:3].tolist()
        y = oracle.fused_mlp(x[order], routing[order, 0], *parameters, splits=splits, **options)
        return y[order.argsort()]

    fused = partial(oracle.fused_moe, index=index, **options)
    assert_identical(*(results(f, [x, routing, *parameters]) for f in (fused, sorted_mlp)))


@SLOW
@pytest.mark.parametrize("name", ["current", "block"])
def test_an_overflow_shows_in_the_gradients(name):
    module = sf.nn.MoE(2, 24, 32, device=DEVICE, recipe=NAMED[name])
    y = module(randn(9, 24), oracle.choices(9, 2, 2), randn(9, 2))
    y.backward(torch.ones_like(y).index_fill_(0, on_device([4]), torch.inf))
    assert not any(p.grad.isfinite().all() for p in module.parameters())


@pytest.mark.parametrize("name", MEASURED)
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_is_routed(name, tokens):
    tensors = [
        randn(tokens, 24),
        randn(tokens, 2),
        *oracle.expert_parameters(2, 24, 32, torch.float),
    ]
    index = torch.full((tokens, 2), 2, device=DEVICE)
    got = results(partial(oracle.fused_moe, index=index, form=GPT_OSS, recipe=NAMED[name]), tensors)
    assert_identical(got, [torch.zeros_like(t) for t in tensors[:1] + tensors])
