"""`sf.nn.Linear`: its three products, what it keeps, and what it refuses."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import error, layer, step
from quantities import RECIPES, VARIANTS, awkward, by_reference
from support import DEVICE, FLOATS, PlannedCalls, assert_identical, like, randn

import steadfuse as sf
from steadfuse import quant

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
CURRENT = RECIPES["current"]
BF16 = torch.bfloat16


def exact_factors(recipe, x, weight, bias, dy):
    """Of y, dx, dw and db: the reference's quantized values, in fp64."""

    def usages(tensor, role):
        quantized = quant.quantize(tensor.detach(), recipe, role=role, columnwise=True)
        return [quantized.dequantize(torch.float32, columnwise=c).double() for c in (False, True)]

    xs, ws, dys = (
        by_reference(usages, *pair) for pair in [(x, "input"), (weight, "weight"), (dy, "gradient")]
    )
    ones = torch.ones_like(dys[0][:, :1])
    with_bias = torch.cat([xs[0], ones], 1), torch.cat([ws[0].T, bias[None]])
    return [with_bias, (dys[0], ws[1]), (dys[1].T, xs[1]), (ones[:, 0], dy.double())]


def check_products(recipe, m, k, n, dtype):
    """FP8's own error is over 3%. This allows for bfloat16, and for the tensor cores' sums."""
    module = layer(recipe, k, n, dtype)
    x, dy = (awkward(m, size, torch.float32, False, spread=2).to(dtype) for size in (k, n))
    module.weight.data = awkward(n, k, torch.float32, False, spread=2).to(dtype) / 64
    got = step(module, x, dy=dy)
    factors = exact_factors(recipe, x, module.weight, module.bias, dy)
    for name, ours, (a, b) in zip(["y", "dx", "dw", "db"], got, factors, strict=True):
        exact = a @ b
        assert (ours.shape, ours.dtype, ours.is_contiguous()) == (exact.shape, dtype, True), name
        # Where a few sums happen to cancel, their terms set the error.
        size = max(exact.norm(), (a.square() @ b.square()).sum().sqrt())
        assert (ours - exact).norm() < (6e-3 if exact.numel() > 100 else 1.5e-2) * size, name


@settings(max_examples=30)
@given(
    st.sampled_from([*VARIANTS, quant.BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1)]),
    *[st.sampled_from([130, 1, 16, 37, 256])] * 3,
    st.sampled_from(FLOATS),
)
def test_any_size(recipe, m, k, n, dtype):
    torch.manual_seed(0)
    check_products(recipe, m, k, n, dtype)


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("sizes", [(640, 2944, 640), (1000, 640, 2880), (2048, 1024, 512)], ids=str)
def test_sizes_at_which_cublas_misreads_unpadded_scales(recipe, sizes, dtype):
    check_products(recipe, *sizes, dtype)


@every_recipe
@pytest.mark.parametrize("shape", [(48,), (2, 3, 7, 48)])
def test_close_to_plain_pytorch(recipe, shape):
    x = randn(*shape, dtype=BF16)
    for got, expected in zip(step(layer(recipe), x), step(layer(None), x), strict=True):
        assert got.shape == expected.shape
        assert error(got, expected) < 0.09


def test_without_a_recipe_it_is_pytorch_s():
    torch.manual_seed(1)
    plain, x = torch.nn.Linear(48, 40, dtype=BF16).to(DEVICE), randn(5, 48, dtype=BF16)
    assert isinstance(layer(None), torch.nn.Linear)
    assert_identical(step(layer(None), x), step(plain, x))


@every_recipe
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("m", "k", "n"), [(0, 48, 40), (5, 0, 40), (5, 48, 0)])
def test_empty(recipe, m, k, n):
    x = randn(m, k, dtype=BF16)
    torch.testing.assert_close(step(layer(recipe, k, n), x), step(layer(None, k, n), x))


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_autocast(recipe, dtype):
    x = randn(20, 48)
    with torch.autocast(DEVICE.type, dtype):
        got, expected = (step(layer(r, dtype=torch.float32), x) for r in (recipe, None))
    assert [t.dtype for t in got] == [dtype, *[torch.float32] * 3]
    assert max(map(error, got, expected)) < 0.09


@every_recipe
def test_an_overflow_reaches_the_loss_scaler(recipe):
    dy = randn(20, 40, dtype=torch.float16)
    dy[3, 5] = torch.inf
    module = layer(recipe, dtype=torch.float16, bias=False)
    _, dx, dw = step(module, randn(20, 48, dtype=torch.float16), dy=dy)
    assert not dx.isfinite().all()
    assert not dw.isfinite().all()


@pytest.mark.parametrize("shape", [(5, 48), (16, 48), (2, 5, 48)])
@pytest.mark.parametrize("n", [32, 40])
def test_the_output_can_be_changed_in_place(shape, n):
    module, x = layer(CURRENT, n=n), randn(*shape, dtype=BF16)
    got = step(module, x, lambda x: module(x).relu_())
    assert_identical(got, step(module, x, lambda x: module(x).relu()))


@every_recipe
@pytest.mark.parametrize("keep", [True, False])
def test_what_is_saved_is_quantized(recipe, keep):
    module, x = layer(recipe, 512, 512, save_quantized_weight=keep), randn(512, 512, dtype=BF16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = step(module, x)
    size = sum(t.nbytes for t in saved if t is not module.weight)
    assert 1 + keep <= size / x.numel() < 1.04 * (1 + keep)
    assert_identical(got, step(layer(recipe, 512, 512), x))


def casts(function):
    """(rowwise, columnwise) of each cast that `function` makes."""
    with PlannedCalls() as recorder:
        function()
    return [args[4:6] for planner, args in recorder.calls if planner.signature.name == "_quantize"]


def test_only_the_usages_that_are_needed_are_made():
    module, x = layer(CURRENT), randn(5, 48, dtype=BF16)
    both, rows, columns = (True, True), (True, False), (False, True)
    assert casts(lambda: step(module, x)) == [both, both, both]
    assert casts(lambda: module(x).sum().backward()) == [both, rows, columns]
    for mode in (torch.no_grad, torch.inference_mode):
        assert casts(mode()(lambda: module(x))) == [rows, rows]
    module.weight.requires_grad_(False)
    assert casts(lambda: step(module, x)) == [rows, both, rows]
    assert casts(lambda: module(x).sum().backward()) == [rows, rows]


@every_recipe
def test_new_weights_are_used_at_once(recipe):
    module, x = layer(recipe, bias=False), randn(5, 48, dtype=BF16)
    before = module(x)
    module.weight.data.neg_()  # As a fused optimizer does, this leaves the version alone.
    assert_identical(module(x), -before)


@every_recipe
def test_microbatches_share_the_weight_only_when_told(recipe):
    module, x = layer(recipe, bias=False), randn(5, 48, dtype=BF16)
    expected = step(layer(recipe, bias=False), x)
    with torch.inference_mode():
        module(x, is_first_microbatch=True)  # Makes no columnwise usage
    assert_identical(step(module, x, lambda x: module(x, is_first_microbatch=False)), expected)
    assert len(casts(lambda: step(module, x, lambda x: module(x, False)))) == 2
    before = module(x, True)
    module.weight.data.neg_()
    assert_identical(module(x, False), before)
    for first in (None, False, True):
        assert_identical(module(x, first), -before)
    module.load_state_dict({"weight": torch.zeros(40, 48)})
    assert not module(x, False).any()


@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["none", *RECIPES])
def test_main_grad(recipe):
    module, x = layer(recipe, fuse_wgrad_accumulation=True), randn(20, 48, dtype=BF16)
    y, dx, dw, db = step(layer(recipe), x)
    with pytest.raises(ValueError, match=r"weight\.main_grad"):
        step(module, x)
    main_grad = module.weight.main_grad = torch.full((40, 48), 1000.0, device=DEVICE)
    got = step(module, x)
    assert got.pop(2) is None
    torch.testing.assert_close(got, [y, dx, db])
    assert error(main_grad - 1000, dw) < 4e-3  # A sum in 16 bits would lose it.
    step(module, x, lambda x: module(x, is_first_microbatch=True))
    assert error(main_grad, dw) < 0.05
    module.weight.grad_added_to_main_grad, module.weight.zero_out_wgrad = False, True
    assert not step(module, x)[2].any()
    assert module.weight.grad_added_to_main_grad
    assert error(main_grad, 2 * dw) < 0.05


@pytest.mark.parametrize("recipe", [None, CURRENT])
def test_main_grad_gets_nothing_from_a_pass_for_the_input_alone(recipe):
    module, x = layer(recipe, fuse_wgrad_accumulation=True), randn(20, 48, dtype=BF16)
    main_grad = module.weight.main_grad = torch.zeros(40, 48, device=DEVICE)
    y = module(x.requires_grad_())
    torch.autograd.grad(y, x, like(y), retain_graph=True)
    y.backward(like(y), inputs=[x], retain_graph=True)
    assert not main_grad.any()
    y.backward(like(y), inputs=[module.weight])
    assert error(main_grad, step(layer(recipe), x)[2]) < 4e-3


@every_recipe
def test_checkpoints_load_across_recipes(recipe):
    plain, module = torch.nn.Linear(48, 40, dtype=BF16), layer(recipe)
    x = randn(5, 48, dtype=BF16)
    step(module, x)
    module.load_state_dict(plain.state_dict())
    assert_identical(module.weight.cpu(), plain.weight)
    for other in (None, *RECIPES.values()):
        target = layer(other)
        target.load_state_dict(module.state_dict())
        assert_identical(target.weight, module.weight)
    assert {key for key in module.state_dict() if "scaling." not in key} == {"weight", "bias"}


@every_recipe
def test_copies_and_pickles(recipe):
    module, x, file = layer(recipe), randn(5, 48, dtype=BF16), io.BytesIO()
    step(module, x)
    torch.save(module, file)
    file.seek(0)
    copies = [copy.deepcopy(module), torch.load(file, weights_only=False)]
    expected = step(module, 2 * x)
    for other in copies:
        assert_identical(step(other, 2 * x), expected)


def test_transformer_engine_s_keywords():
    options = dict(params_dtype=BF16, init_method=torch.nn.init.ones_, return_bias=True)
    module = sf.nn.Linear(16, 4, recipe=CURRENT, device=DEVICE, **options)
    module.bias.data += 5
    y, bias = module(torch.ones(16, dtype=BF16, device=DEVICE))
    assert (y.tolist(), bias.tolist()) == ([16] * 4, [5] * 4)


def test_bad_input():
    module, x = layer(CURRENT), randn(5, 48, dtype=BF16).requires_grad_()
    y = module(x)
    for call, kind, message in [
        (lambda: module(x[:, :40]), ValueError, r"\[..., 48\], got shape \[5, 40\]"),
        (lambda: module(x.float()), TypeError, "must be torch.bfloat16 .* got torch.float32"),
        (lambda: module(x.to("meta")), ValueError, "input is on meta"),
        (lambda: module(x, 0), TypeError, "is_first_microbatch .* got 0"),
        (lambda: layer(CURRENT).double()(x.double()), TypeError, "torch.float64"),
        (lambda: setattr(module, "recipe", "fp8"), TypeError, "recipe must be"),
        (lambda: layer(CURRENT, amax_reduction_group=0), TypeError, "ProcessGroup"),
        (
            lambda: torch.autograd.grad(y, x, like(y), create_graph=True),
            NotImplementedError,
            "second",
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert module.recipe == CURRENT
