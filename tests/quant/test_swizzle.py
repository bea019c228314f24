"""The layout of scales that a GEMM reads."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quantities import assert_same_bits, assert_same_tensors, awkward
from support import DEVICE, LAYOUTS, randn

from steadfuse import quant
from steadfuse.ops.quant import planned

MX = quant.MXFP8()


def random_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=DEVICE)


def by_formula(scales):
    rows, cols = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    i, j = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in scales.shape), indexing="ij")
    out = scales.new_zeros(rows * cols)
    out[(i // 128 * (cols // 4) + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4] = scales
    return out.view(rows, cols)


def test_known_places():
    scales = random_bytes(256, 8)
    got = quant.swizzle_scales(scales).flatten()
    places = {(0, 3): 3, (32, 0): 4, (1, 0): 16, (127, 3): 511, (0, 4): 512, (130, 5): 1569}
    assert [got[at] for at in places.values()] == [scales[at] for at in places]


shapes = st.tuples(st.sampled_from([130, 0, 1, 128]), st.sampled_from([37, 0, 1, 4, 32]))


@settings(max_examples=25)
@given(st.lists(st.tuples(shapes, st.sampled_from([None, *LAYOUTS])), max_size=5))
def test_lists_of_any_shapes_and_strides(drawn):
    tensors = [
        LAYOUTS.get(min(shape) and name, torch.clone)(random_bytes(*shape)) for shape, name in drawn
    ]
    swizzled = quant.swizzle_scales(tensors)
    for x, y, back in zip(tensors, swizzled, quant.unswizzle_scales(swizzled), strict=True):
        assert_same_bits(y, by_formula(x))
        assert_same_bits(quant.swizzle_scales(x), y)
        assert_same_bits(back[: x.shape[0], : x.shape[1]], x)
        assert back.count_nonzero() == x.numel()


@pytest.mark.kernels
def test_a_long_list_takes_one_call(monkeypatch):
    monkeypatch.delattr(planned, "swizzle")
    tensors = [random_bytes(1 + i, 3) for i in range(70)]
    for x, y in zip(tensors, quant.swizzle_scales(tensors), strict=True):
        assert_same_bits(y, by_formula(x))


def test_e8m0_keeps_its_dtype():
    scales = random_bytes(5, 3)
    got = quant.swizzle_scales(scales.view(torch.float8_e8m0fnu))
    assert_same_bits(got, by_formula(scales).view(torch.float8_e8m0fnu))


@pytest.mark.parametrize("splits", [None, [130, 0, 33]])
def test_a_cast_writes_what_swizzling_would(splits):
    x = awkward(170, 200)
    plain, direct = (
        quant.quantize(x, MX, columnwise=True, swizzle=s, splits=splits) for s in (False, True)
    )
    assert_same_tensors(quant.swizzle_scales(plain), direct)
    assert_same_tensors(quant.unswizzle_scales([direct])[0], plain)
    for usage in (False, True):
        assert_same_bits(direct.dequantize(columnwise=usage), plain.dequantize(columnwise=usage))


def test_padding_becomes_zero_unless_the_check_is_off():
    padded = random_bytes(128, 4)
    x = dataclasses.replace(quant.quantize(randn(5, 70), MX), scales=padded)
    assert_same_bits(quant.swizzle_scales(x).scales, by_formula(padded[:5, :3]))
    x.scales = padded.T
    with pytest.raises(ValueError, match=r"scales.scales must have the shape \[5, 3\]"):
        quant.swizzle_scales(x)
    assert_same_bits(quant.swizzle_scales(x, check=False).scales, by_formula(padded.T))


@pytest.mark.parametrize("splits", [[130, 0, 33], [64, 64], [0, 0]], ids=str)
def test_a_group_compact_and_padded(splits):
    x = awkward(170, 1100, special=False)
    group = quant.quantize(x, MX, columnwise=True, splits=splits)
    members = [quant.quantize(part, MX, columnwise=True) for part in x[: sum(splits)].split(splits)]
    for name in ("scales", "columnwise_scales"):  # Fills the padding
        getattr(group, name).masked_fill_(getattr(group, name) == 0, 255)
    swizzled = quant.swizzle_scales(group)
    compact = quant.unswizzle_scales(swizzled, compact=True)
    for axis, name in enumerate(["scales", "columnwise_scales"]):
        parts = [getattr(member, name) for member in members]
        joined = torch.cat(parts, axis)
        assert_same_bits(getattr(compact, name).narrow(axis, 0, joined.shape[axis]), joined)
        assert getattr(compact, name).sum() == joined.sum()
        expected = torch.cat([by_formula(part).flatten() for part in parts])
        got = getattr(swizzled, name).flatten()
        assert_same_bits(got[: len(expected)], expected)
        assert not got[len(expected) :].any()
    assert_same_tensors(quant.swizzle_scales(compact), swizzled)


def test_bad_input():
    scales, x = random_bytes(5, 3), quant.quantize(randn(5, 70), MX)
    for call, error, message in [
        (lambda: quant.swizzle_scales(scales.float()), TypeError, "uint8 .* torch.float32"),
        (lambda: quant.swizzle_scales([scales, 3]), TypeError, r"scales\[1\] .* int"),
        (lambda: quant.swizzle_scales(scales[0]), ValueError, "a matrix"),
        (lambda: quant.swizzle_scales([scales, scales.to("meta")]), ValueError, "one device"),
        (lambda: quant.unswizzle_scales(scales), ValueError, r"\[128, 4\], got \[5, 3\]"),
        (lambda: quant.unswizzle_scales(x), ValueError, "not swizzled"),
        (lambda: quant.swizzle_scales(quant.swizzle_scales(x)), ValueError, "already swizzled"),
        (lambda: quant.unswizzle_scales(x, compact=True), ValueError, "for a group"),
    ]:
        with pytest.raises(error, match=message):
            call()
