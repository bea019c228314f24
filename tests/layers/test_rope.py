"""Rotary embeddings."""

from functools import partial

import pytest
import torch
from against import assert_follows, results
from support import DEVICE, FLOATS, assert_identical, randn

import steadfuse as sf


def tables(*shape, dtype=torch.float32):
    angles = randn(*shape) * 3
    return angles.cos().to(dtype), angles.sin().to(dtype)


def plain(x, cos, sin, interleaved=False):
    """For bshd"""
    n = cos.shape[-1]
    c, s = (t[..., : x.shape[1], None, :].to(x.dtype) for t in (cos, sin))
    a, b = (
        x[..., : 2 * n]
        .unflatten(-1, (n, 2) if interleaved else (2, n))
        .unbind(-1 if interleaved else -2)
    )
    turned = torch.stack([a * c - b * s, b * c + a * s], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., 2 * n :]], -1)


# Whole vectors, a part of the head, odd sizes, and a table for each sequence
@pytest.mark.parametrize(
    ("d", "table"), [(64, (9, 32)), (80, (20, 16)), (15, (1, 9, 5)), (48, (2, 9, 24))]
)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values(dtype, interleaved, d, table):
    cos, sin = tables(*table, dtype=dtype)
    form = dict(cos=cos, sin=sin, interleaved=interleaved)
    assert_follows(
        partial(sf.rope, **form), partial(plain, **form), [randn(2, 9, 3, d, dtype=dtype)]
    )


@pytest.mark.parametrize(("layout", "dims"), [("sbhd", (0, 1)), ("bhsd", (1, 2))])
def test_layouts(layout, dims):
    x, table = randn(2, 7, 3, 16), tables(2, 7, 8)
    assert_identical(
        sf.rope(x.transpose(*dims), *table, layout=layout).transpose(*dims), sf.rope(x, *table)
    )


@pytest.mark.parametrize("lengths", [[5, 0, 9, 1], [12], [0, 0, 3] * 11])
def test_each_packed_sequence_starts_at_zero(lengths):
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    x, table = randn(sum(lengths) + 2, 3, 16), tables(12, 8)

    def each(x):
        return torch.cat([plain(part[None], *table)[0] for part in x.split([*lengths, 1, 1])])

    packed = partial(sf.rope, cos=table[0], sin=table[1], layout="thd", cu_seqlens=starts)
    torch.testing.assert_close(results(packed, [x]), results(each, [x]))


@pytest.mark.parametrize("d", [32, 12])
@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_with_an_entry_for_each_feature(interleaved, d):
    cos, sin = tables(7, d)

    def by_rotated_halves(x):
        pairs, dim = ((-1, 2), -1) if interleaved else ((2, -1), -2)
        a, b = x.unflatten(-1, pairs).unbind(dim)
        return x * cos[:, None] + torch.stack([-b, a], dim).flatten(-2) * sin[:, None]

    ours = partial(sf.rope, cos=cos, sin=sin, interleaved=interleaved, per_feature=True)
    assert_follows(ours, by_rotated_halves, [randn(2, 7, 3, d)])


def test_a_position_past_the_table_is_nan():
    starts = torch.tensor([0, 6], device=DEVICE)
    y = sf.rope(randn(6, 1, 16), *tables(4, 8), layout="thd", cu_seqlens=starts)
    assert y.isnan().all((1, 2)).tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ((5, 16), {}, "pass per_feature=True"),
        ((4, 8), {}, "cover 5 positions"),
        ((3, 5, 8), {}, r"\[2, positions, pairs\]"),
        ((5, 8), dict(layout="thd"), "x must be thd"),
        ((5, 8), dict(layout="hsd"), "layout must be one of"),
        ((5, 8), dict(cu_seqlens=torch.tensor([0, 5])), "for the layout 'thd'"),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises(ValueError, match=message):
        sf.rope(randn(2, 5, 3, 16), *tables(*table), **options)


def test_a_table_s_gradient_is_not_dropped():
    cos, sin = tables(5, 8)
    with pytest.raises(ValueError, match="no gradient"):
        sf.rope(randn(2, 5, 3, 16), cos.requires_grad_(), sin)
