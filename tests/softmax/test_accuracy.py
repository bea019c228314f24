"""sf.softmax against fp64, on shapes that reach every kernel and both sides of each threshold."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import check, plain_softmax
from support import DEVICE, FLOATS, coin, randn

import steadfuse as sf

LENGTHS = [
    *(1, 2, 7, 8, 49),  # Shorter than a vector, or moved one element at a time
    *(128, 129, 137, 197, 512, 520, 1024),  # Short rows; from 137, odd ones have edges
    *(1500, 2048, 2056, 4097, 6000, 8192, 9001, 16384),  # One row, in each count of chunks
    *(16392, 32768, 40001),  # Streamed
]
VARIANTS = ["plain", "mask", "causal", "everything"]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", LENGTHS)
def test_row_lengths(n, dtype, variant):
    both = variant == "everything"
    check(
        randn(1, 2, 3, n, dtype=dtype) * (3 if both else 1),
        scale=128**-0.5 if both else 1.0,
        mask=coin(1, 1, 3, n) if both or variant == "mask" else None,
        causal=both or variant == "causal",
        sink=randn(2) if both else None,
    )


@pytest.mark.parametrize("causal", ["top_left", "bottom_right"])
@pytest.mark.parametrize("shape", [(2, 40, 40), (1, 70, 24), (1, 24, 70), (1, 300, 261), (3, 1, 9)])
def test_triangles(shape, causal):
    check(randn(*shape, dtype=torch.bfloat16), causal=causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", [16, 200, 203])
def test_a_mask_at_every_byte_offset(n, dtype):
    """Rows of n + 1 bytes, whose neighbours in memory would hide what they should not."""
    mask = torch.full((9, n + 1), 255, dtype=torch.uint8, device=DEVICE)
    mask[:, 1:] *= coin(9, n)
    check(randn(3, 9, n, dtype=dtype), mask=mask[:, 1:])


@pytest.mark.parametrize("n", [2048, 4099, 20003])
def test_long_rows_that_are_mostly_hidden(n):
    check(randn(2, 9, n, dtype=torch.bfloat16), causal="top_left")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", [640, 1001, 1500, 2048, 3000, 4097, 5200, 8192, 9000])
def test_whole_triangles(n, dtype):
    """The triangle ends at every column, and so in every chunk."""
    check(randn(1, 1, n, n, dtype=dtype), causal=True, scale=0.7)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 2, 700, 20001), (1, 1, 1200, 40000)])
def test_enough_long_rows_to_fill_the_gpu(shape):
    x = randn(*shape, dtype=torch.bfloat16)
    check(x, causal=True, mask=coin(*shape[-2:]), sink=randn(shape[1]))


@pytest.mark.parametrize("n", [1_000_000, 999_999])
def test_a_million_columns(n):
    check(randn(1, 1, 1, n, dtype=torch.bfloat16), mask=coin(n), sink=randn(1) + 12)


def test_rows_that_share_a_large_mask():
    """They are reordered, so that the mask is read from memory once."""
    n_queries = 70 if DEVICE.type == "cpu" else 333
    x = randn(2, 2, n_queries, 16000, dtype=torch.bfloat16)
    check(x, mask=coin(2, 1, n_queries, 16000), causal=True, sink=randn(2))


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (0, 3, 1, 2), (3, 2, 1, 0)])
@pytest.mark.parametrize("shape", [(2, 8, 64, 72), (3, 5, 67, 71)])
def test_large_permuted_inputs(shape, order):
    """They go through a transposing copy."""

    def permuted(tensor):
        inverse = [order.index(d) for d in range(4)]
        return tensor.permute(inverse).contiguous().permute(order)

    x, dy = randn(2, *shape, dtype=torch.float16)
    mask = permuted(coin(1, *shape[1:])).expand(shape)
    check(permuted(x), permuted(dy), mask=mask)


def test_a_large_transposed_matrix():
    check(randn(300, 264, dtype=torch.bfloat16).T)


@st.composite
def calls(draw):
    shape = [*draw(st.lists(st.integers(1, 4), max_size=4)), draw(st.integers(1, 300))]
    mask_shape = [draw(st.sampled_from([1, n])) for n in shape][draw(st.integers(0, len(shape))) :]
    return {
        "shape": shape,
        "dtype": draw(st.sampled_from(FLOATS)),
        "scale": draw(st.sampled_from([1.0, 0.125, 0.3, -2.0, 0.0])),
        "mask_shape": draw(st.sampled_from([None, mask_shape])),
        "causal": len(shape) > 1 and draw(st.sampled_from([False, True, "top_left"])),
        "sink": len(shape) == 4 and draw(st.booleans()),
        "margin": draw(st.integers(0, 9)),
    }


@settings(max_examples=60)
@given(calls())
def test_any_call(call):
    torch.manual_seed(0)
    *leading, n = call["shape"]
    x = randn(*leading, n + call["margin"], dtype=call["dtype"])[..., call["margin"] :]
    mask = None if call["mask_shape"] is None else coin(*call["mask_shape"])
    sink = randn(leading[1]) if call["sink"] else None
    check(x, scale=call["scale"], mask=mask, causal=call["causal"], sink=sink)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("with_sink", [False, True])
def test_second_derivative(with_sink, causal):
    x, dy, sink = randn(2, 3, 5, 7), randn(2, 3, 5, 7), randn(3)

    def penalty_gradients(function, dtype):
        leaves = [t.to(dtype).requires_grad_() for t in (dy, x, sink)][: 2 + with_sink]
        y = function(leaves[1], 0.7, causal=causal, sink=leaves[2] if with_sink else None)
        grads = torch.autograd.grad(y, leaves[1:], leaves[0], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)

    ours = penalty_gradients(sf.softmax, torch.float32)
    exact = penalty_gradients(plain_softmax, torch.float64)
    torch.testing.assert_close(ours, [g.float() for g in exact])
