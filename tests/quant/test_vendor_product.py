"""What is handed to `torch._scaled_mm`, checked by a stand-in that reads memory as cuBLAS does."""

import pytest
import torch
from quantities import RECIPES
from support import DEVICE, FLOATS, TARGETS
from test_linear import check_products

from steadfuse import quant
from steadfuse.ops.linear import product
from steadfuse.ops.quant import kinds
from steadfuse.runtime.platform import H100


def values(data, scales):
    """`data` has its contraction last, and so have scales in fp32."""
    rows, k = data.shape
    assert (data.is_contiguous(), k % 16) == (True, 0)
    blocks = -(-k // 128)
    if scales.dtype == torch.float8_e8m0fnu:
        assert (scales.numel(), k % 32) == (-(-rows // 128) * 128 * blocks * 4, 0)
        plain = quant.unswizzle_scales(scales).float()
        return data.float() * plain.repeat_interleave(32, 1)[:rows, :k]
    if scales.numel() == 1 or scales.shape == (rows, 1):
        assert scales.is_contiguous()
        return data.float() * scales
    assert rows % 4 == 0
    if scales.shape == (rows, blocks):
        assert scales.stride() == (1, rows)
    else:
        assert (scales.shape, scales.is_contiguous()) == ((-(-rows // 128), blocks), True)
        scales = scales.as_strided(scales.shape, (-(-blocks // 4) * 4, 1))
        scales = scales.repeat_interleave(128, 0)[:rows]
    return data.float() * scales.repeat_interleave(128, 1)[:, :k]


@pytest.mark.uninterpreted
@pytest.mark.skipif(DEVICE.type == "cuda", reason="test_linear.py runs the real one")
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sizes", [(130, 640, 300), (1, 7, 16)], ids=str)
def test_operands_are_laid_out_for_cublas(monkeypatch, recipe, dtype, sizes):
    calls = []

    def scaled_mm(a, b, a_scales, b_scales, bias, _, out_dtype, fast):
        assert b.shape[1] % 16 == 0
        assert b.dtype == torch.float8_e4m3fn
        assert not (fast and isinstance(recipe, (quant.BlockScaling, quant.MXFP8)))
        turned = b_scales.T if b_scales.dim() == 2 and b_scales.dtype == torch.float32 else b_scales
        out = values(a, a_scales) @ values(b.T, turned).T
        if bias is not None:
            assert bias.dtype == out_dtype != torch.float32
            out += bias
        calls.append(fast)
        return out.to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setitem(product._native, DEVICE, range(5))
    check_products(recipe, *sizes, dtype)
    assert calls[1:] == [False, False]


def test_where_cublas_has_blocks():
    def blocks(gpu, cuda=(13, 0), pytorch=(2, 11)):
        return set(product.native_kinds(gpu, cuda, pytorch)) - {kinds.TENSOR, kinds.ROW}

    assert blocks(H100) == blocks(H100, (12, 9), (2, 10)) == {kinds.BLOCK, kinds.SQUARE}
    assert blocks(H100, (12, 8)) == blocks(H100, pytorch=(2, 9)) == blocks(TARGETS[3]) == set()
    assert blocks(TARGETS[2]) == {kinds.MX}
