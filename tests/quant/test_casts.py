"""The values and scales of a cast: against worked examples, torchao, and the reference's bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quantities import (
    RECIPES,
    VARIANTS,
    assert_same_bits,
    assert_same_tensors,
    awkward,
    by_reference,
)
from support import DEVICE, FLOATS, LAYOUTS, randn

from steadfuse import quant
from steadfuse.ops.quant import reference
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.recipes import ROLES
from steadfuse.ops.quant.storage import FORMATS, Cast

tl = pytest.importorskip("triton.language")
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
FLOAT_MAX = torch.finfo(torch.float32).max


def row(*values):
    return torch.tensor([values], dtype=torch.float32, device=DEVICE)


def boundaries(dtype):
    """Each finite value of a format, each tie between two, and the fp32 values beside those; and
    what each must become."""
    grid = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    grid = grid[grid.isfinite()]
    below, above, ties = grid[:-1], grid[1:], (grid[:-1] + grid[1:]) / 2
    even = torch.where(torch.arange(len(ties)) % 2 == 0, below, above)
    beyond = torch.tensor([1.01, 1.2, 2, 1e30, torch.inf]) * grid[-1]
    x = torch.cat([grid, ties, ties.nextafter(below), ties.nextafter(above), beyond])
    y = torch.cat([grid, even, below, above, grid[-1].expand(5)])
    nan = torch.tensor([torch.nan])
    return torch.cat([x, -x, nan])[None], torch.cat([y, -y, nan])[None]


@pytest.mark.parametrize("role", ["input", "gradient"])
def test_rounds_to_nearest_even_and_saturates(role):
    dtype = FORMATS[role == "gradient"]
    x, expected = boundaries(dtype)
    amax = torch.tensor([torch.finfo(dtype).max], device=DEVICE)  # For a scale of 1
    got = quant.quantize(x.to(DEVICE), quant.DelayedScaling(), role=role, amax=amax).data
    assert got.dtype == dtype
    assert_same_bits(got.float(), expected)
    assert torch.equal(got.float().signbit().cpu()[0, :-1], x.signbit()[0, :-1])


@pytest.mark.kernels
@pytest.mark.parametrize("fp8", range(4), ids=map(str, FORMATS))
def test_other_gpus_and_formats_round_alike(fp8):
    """Their kernels round before they cast, which any GPU can try."""
    from steadfuse.ops.quant.kernels.cast import rounded_to

    @pytest.importorskip("triton").jit
    def kernel(x_ptr, ROUND: tl.constexpr, FP8: tl.constexpr):
        at = x_ptr + tl.arange(0, 2048)
        tl.store(at, ROUND(tl.load(at), FP8))

    x, expected = boundaries(FORMATS[fp8])
    amax = torch.tensor([torch.finfo(FORMATS[fp8]).max])
    args = (x, None, amax, None, True, False, False, *Cast(TENSOR, fp8))
    assert_same_bits(reference.quantize(*args)[0].float()[:, : x.shape[1]], expected)
    values = torch.nn.functional.pad(x, (0, 2048 - x.shape[1])).to(DEVICE)
    kernel[1,](values, rounded_to, [tl.float8e4nv, tl.float8e5, tl.float8e4b8, tl.float8e5b16][fp8])
    assert_same_bits(values[:, : x.shape[1]], expected)


@pytest.mark.parametrize(
    ("recipe", "values", "inverse", "data"),
    [
        (quant.CurrentScaling(), [7, -3.5], 1 / 64, [448, -224]),
        (quant.CurrentScaling(), [0, 0], 1, [0, 0]),
        (quant.CurrentScaling(), [torch.inf, 2], 1, [448, 2]),
        (quant.CurrentScaling(), [torch.nan, 7], 1 / 64, [torch.nan, 448]),
        (quant.CurrentScaling(), [2.0**-126], 1 / FLOAT_MAX, [4]),
        (quant.CurrentScaling(amax_epsilon=14), [7], 1 / 32, [224]),
        (quant.CurrentScaling(power_of_2=True), [8], 1 / 32, [256]),
        (quant.DelayedScaling(margin=2), [7], 1 / 16, [112]),
        (quant.BlockScaling(), [7, 1], 1 / 64, [448, 64]),
        (quant.BlockScaling(), [7.0000005, 1], 1 / 32, [224, 32]),
        (quant.BlockScaling(), [2.0**-130], 2.0**-127, [0.125]),
        (quant.MXFP8(), [448, 1], 127, [448, 1]),
        (quant.MXFP8(), [500, 1], 128, [256, 0.5]),  # Rounded down, the scale would clip it.
        (quant.MXFP8(), [0, 0], 0, [0, 0]),
        (quant.MXFP8(), [2.0**-120], 0, [128]),
        (quant.MXFP8(), [2.0**-118], 1, [256]),
        (quant.MXFP8(), [torch.inf, 1], 254, [448, 0]),
        (quant.MXFP8(), [torch.nan, 448], 127, [torch.nan, 448]),
    ],
)
def test_worked_examples(recipe, values, inverse, data):
    got = quant.quantize(row(*values), recipe)
    assert got.scales.item() == torch.tensor(inverse, dtype=got.scales.dtype).item()
    assert_same_bits(got.data.float(), row(*data))


@pytest.mark.parametrize(
    ("recipe", "role", "block", "rowwise", "columnwise"),
    [
        (RECIPES["current"], "input", "tensor", [1], [1]),
        (RECIPES["per-row"], "input", "row", [150, 1], [300, 1]),
        (RECIPES["block"], "input", "1x128", [150, 3], [300, 2]),
        (RECIPES["block"], "weight", "128x128", [2, 3], [3, 2]),
        (RECIPES["mxfp8"], "input", "1x32", [150, 10], [300, 5]),
    ],
)
def test_shapes(recipe, role, block, rowwise, columnwise):
    x = randn(3, 50, 300)
    got = quant.quantize(x, recipe, role=role, columnwise=True)
    assert (got.block, got.data.shape, got.columnwise_data.shape) == (block, x.shape, (300, 150))
    assert [list(got.scales.shape), list(got.columnwise_scales.shape)] == [rowwise, columnwise]
    turned = quant.quantize(x.flatten(0, 1).T, recipe, role=role)
    assert_same_bits(got.columnwise_data, turned.data)
    assert_same_bits(got.columnwise_scales, turned.scales)
    for usage in (False, True):
        back = got.dequantize(columnwise=usage)
        assert ((back - x).abs() <= x.abs() / 16 + 1e-4).all()


@pytest.mark.kernels
@settings(max_examples=120)
@given(st.data())
def test_the_kernels_give_the_bits_of_the_reference(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    recipe, dtype = pick(*VARIANTS), pick(*FLOATS)
    rows, cols = pick(150, 1, 31, 128, 257), pick(272, 1, 33, 128, 300)
    x = awkward(rows, cols, dtype, special=pick(True, False), spread=pick(40, 2))
    x = pick(torch.clone, *LAYOUTS.values())(x)
    rowwise, columnwise = pick((True, True), (True, False), (False, True))
    options = dict(rowwise=rowwise, columnwise=columnwise, role=pick(*ROLES))
    options["swizzle"] = isinstance(recipe, quant.MXFP8) and pick(False, True)
    options["bias_gradient"] = pick(False, True)
    if pick(False, False, True):
        counts = data.draw(st.lists(st.integers(-3, rows), min_size=1, max_size=4))
        options["splits"] = torch.tensor(
            counts, device=DEVICE, dtype=pick(torch.int32, torch.int64)
        )
    if isinstance(recipe, quant.DelayedScaling) and pick(True, False):
        members = len(options.get("splits", [0]))
        options["amax"] = torch.tensor([pick(3.7, 0.0) for _ in range(members)], device=DEVICE)
    got = quant.quantize(x, recipe, **options)
    assert_same_tensors(got, by_reference(quant.quantize, x, recipe, **options))
    usage = dict(dtype=pick(*FLOATS), columnwise=columnwise and pick(True, False))
    assert_same_bits(got.dequantize(**usage), by_reference(got.dequantize, **usage))


@pytest.mark.kernels
@pytest.mark.parametrize("recipe", VARIANTS[1:], ids=str)
@pytest.mark.parametrize("role", ["weight", "gradient"])
def test_every_bfloat16_value(recipe, role):
    """Each is the amax of a row and of a block, or is beside it."""
    x = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16).view(256, 256).to(DEVICE)
    options = dict(role=role, columnwise=True)
    expected = by_reference(quant.quantize, x, recipe, **options)
    assert_same_tensors(quant.quantize(x, recipe, **options), expected)


@pytest.mark.parametrize("cols", [4097, 16384, 16385])
def test_rows_on_both_sides_of_the_longest_that_is_held(cols):
    x = awkward(3, cols, special=False)
    got = quant.quantize(x, RECIPES["per-row"])
    amax = x.float().abs().amax(1, keepdim=True)
    torch.testing.assert_close(got.scales, amax / 448, rtol=1e-6, atol=0)
    assert (got.data.float().abs().amax(1) == 448).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("role", ["input", "gradient"])
def test_mxfp8_agrees_with_torchao(dtype, role):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    x = awkward(160, 288, dtype, special=False)
    x[3], x[:, 5], x[7, 7] = 0, 0, torch.inf
    options = dict(role=role, columnwise=True)
    got, direct = (
        quant.quantize(x, quant.MXFP8(fp8_format="hybrid"), swizzle=s, **options) for s in (0, 1)
    )
    for prefix, source in {"": x, "columnwise_": x.T}.items():
        mode = mx.ScaleCalculationMode.RCEIL
        scales, data = mx.to_mx(source.cpu().contiguous(), got.data.dtype, 32, mode)
        scales = scales.view(torch.uint8)
        assert_same_bits(getattr(got, prefix + "data"), data)
        assert_same_bits(getattr(got, prefix + "scales"), scales)
        for swizzled in (direct, quant.swizzle_scales(got)):
            assert_same_bits(getattr(swizzled, prefix + "scales").flatten(), to_blocked(scales))


@every_recipe
def test_zeros_and_tiny_values_come_back(recipe):
    for x in (torch.zeros(4, 64, device=DEVICE), 1e-36 * (1 + randn(4, 64).abs())):
        back = quant.quantize(x, recipe).dequantize()
        torch.testing.assert_close(back, x, rtol=1 / 16, atol=0)


@every_recipe
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_bias_gradient_is_of_the_values_before_the_cast(recipe, dtype):
    x = randn(300, 70, dtype=dtype)
    got = quant.quantize(x, recipe, role="gradient", bias_gradient=True).bias_gradient
    torch.testing.assert_close(
        got, x.double().sum(0).to(dtype), atol=2e-5, rtol=torch.finfo(dtype).eps
    )


def test_a_given_amax_is_used_and_the_true_one_still_measured():
    amax = torch.tensor([7.0], device=DEVICE)
    got = quant.quantize(row(1, -10), quant.DelayedScaling(), amax=amax)
    assert (got.data.float().tolist(), got.scales.item()) == ([[64, -448]], 1 / 64)
    assert got.amax.tolist() == [10]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_more_than_2_to_the_31_elements(recipe):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    tail = randn(128, 4096, dtype=torch.bfloat16)
    x = torch.zeros((1 << 19) + 128, 4096, dtype=torch.bfloat16, device=DEVICE)
    x[-128:] = tail
    got, expected = (quant.quantize(t, RECIPES[recipe], columnwise=True) for t in (x, tail))
    assert_same_bits(got.data[-128:], expected.data)
    assert_same_bits(got.columnwise_data[:, -128:], expected.columnwise_data)
    assert_same_bits(got.dequantize(columnwise=True)[-128:], expected.dequantize(columnwise=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quant.quantize(x, "mxfp8"), TypeError, "recipe must be .* got 'mxfp8'"),
        (lambda x: quant.quantize(x, quant.MXFP8), TypeError, "recipe must be"),
        (lambda x: quant.quantize([1.0], quant.MXFP8()), TypeError, "x must be a tensor"),
        (lambda x: quant.quantize(x.double(), quant.MXFP8()), TypeError, "x .* torch.float64"),
        (lambda x: quant.quantize(x[0, 0], quant.MXFP8()), ValueError, "one dimension"),
        (lambda x: quant.quantize(x, quant.MXFP8(), role="dy"), ValueError, "role .* 'dy'"),
        (lambda x: quant.quantize(x, quant.MXFP8(), rowwise=False), ValueError, "must be True"),
        (lambda x: quant.quantize(x, RECIPES["block"], swizzle=True), ValueError, "for MXFP8"),
        (lambda x: quant.quantize(x, quant.MXFP8(), amax=x), ValueError, "for DelayedScaling"),
        (lambda x: quant.quantize(x, RECIPES["delayed"], amax=x), ValueError, r"amax .* \[1\]"),
        (lambda x: quant.quantize(x, quant.MXFP8(), splits=[3, 2]), ValueError, "at most 4"),
        (lambda x: quant.quantize(x, quant.MXFP8(), splits=x[0]), TypeError, "splits .* int32"),
        (
            lambda x: quant.quantize(x, quant.MXFP8()).dequantize(columnwise=True),
            ValueError,
            "no c",
        ),
        (lambda x: quant.MXFP8(fp8_format="e5m2"), ValueError, "fp8_format .* 'e5m2'"),
        (lambda x: quant.DelayedScaling(amax_history_len=0), ValueError, "amax_history_len .* 0"),
        (lambda x: quant.DelayedScaling(margin=0.5), ValueError, "margin .* 0.5"),
        (lambda x: quant.CurrentScaling(amax_epsilon=torch.nan), ValueError, "amax_epsilon"),
        (lambda x: quant.BlockScaling(x_block_scaling_dim=2), ValueError, "at most one"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 32))
