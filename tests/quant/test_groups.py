"""Each member of a group is quantized as it would be alone."""

import pytest
import torch
from quantities import RECIPES, assert_same_bits, awkward
from support import DEVICE, randn

from steadfuse import quant


@pytest.mark.parametrize("splits", [[5, 0, 3], [0, 0, 0], [130, 128, 1], [270]], ids=str)
@pytest.mark.parametrize(
    ("recipe", "role"), [*((name, "gradient") for name in RECIPES), ("block", "weight")]
)
def test_members_share_nothing(recipe, role, splits):
    x = awkward(270, 136, special=False, spread=6)
    x[sum(splits) :] = torch.nan  # Past the last member
    options = dict(recipe=RECIPES[recipe], role=role, columnwise=True, bias_gradient=True)
    group = quant.quantize(x, splits=splits, **options)
    assert group.splits.tolist() == splits == group.offsets.diff().tolist()
    assert group.padded_offsets.diff().tolist() == [-(-n // 128) * 128 for n in splits]
    back = [group.dequantize(columnwise=usage) for usage in (False, True)]
    for g, count in enumerate(splits):
        rows = slice(*group.offsets[g : g + 2].tolist())
        start, stop = group.padded_offsets[g : g + 2].tolist()
        alone = quant.quantize(x[rows], **options)
        assert_same_bits(group.data[rows], alone.data)
        assert_same_bits(group.columnwise_data[:, start : start + count], alone.columnwise_data)
        assert not group.columnwise_data[:, start + count : stop].view(torch.uint8).any()
        torch.testing.assert_close(group.bias_gradient[g], alone.bias_gradient)
        for usage in (False, True):
            assert_same_bits(back[usage][rows], alone.dequantize(columnwise=usage))
        if alone.block == "tensor":
            assert_same_bits(group.scales[g : g + 1], alone.scales)
            assert_same_bits(group.amax[g : g + 1], alone.amax)
    for tensor in (group.data.view(torch.uint8), *back):
        assert not tensor[sum(splits) :].any()


@pytest.mark.parametrize(
    ("splits", "kept"),
    [
        ([-5, 4, 99, 1], [0, 4, 6, 0]),
        ([1 << 62] * 3, [10, 0, 0]),
        ([0] * 299 + [7], [0] * 299 + [7]),
    ],
)
def test_splits_on_the_device_are_cut_down_to_what_fits(splits, kept):
    x, splits = randn(10, 32), torch.tensor(splits, device=DEVICE)
    group = quant.quantize(x, quant.MXFP8(), splits=splits)
    assert group.splits.tolist() == kept
    assert_same_bits(group.data[: sum(kept)], quant.quantize(x[: sum(kept)], quant.MXFP8()).data)
