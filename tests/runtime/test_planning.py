"""The pure functions that plans are built from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfuse.ops.layout.planning import divisor
from steadfuse.ops.softmax import tiles
from steadfuse.runtime.plan import Passed
from steadfuse.runtime.signature import Signature


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_division_by_multiplying(d, n):
    _, multiplier, shift = divisor(d)
    assert 2**31 <= multiplier < 2**32  # So it always has one type, and no product overflows.
    for value in (n, max(0, n // d * d - 1), 2**31 - 1):
        assert value * multiplier >> shift == value // d


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_a_held_row_needs_a_count_of_chunks_that_its_kernel_has(itemsize, backward, causal, masked):
    classes = set()
    for n in range(1, 40000):
        vec = tiles.vector_width(n, itemsize)
        body = n // vec * vec
        tile = tiles.choose(body, itemsize, backward, causal, masked)
        assert not tile.chunks or tile.fewest <= -(-body // tile.chunk) <= tile.chunks, n
        classes.add(tile)
    assert len(classes) <= 24


@pytest.mark.parametrize(
    ("schema", "keyed", "message"),
    [
        ("f(Tensor x, str mode) -> Tensor", [], "mode has the type"),
        ("f(Tensor x, *, int n) -> Tensor", [], "n must be positional"),
        ("f(Tensor(a!) x) -> Tensor(a!)", [], "only new tensors"),
        ("f(Tensor? x) -> Tensor", [], "takes its device from a tensor"),
        ("f(Tensor x) -> Tensor", ["n"], "keyed names"),
    ],
)
def test_schemas_that_a_plan_cannot_carry(schema, keyed, message):
    with pytest.raises(ValueError, match=message):
        Signature(schema, keyed)


@pytest.mark.parametrize("read", [bool, float, lambda n: n == 0, lambda n: n != 1, lambda n: n * 2])
def test_a_planner_cannot_read_a_scalar_that_is_not_keyed(read):
    with pytest.raises(TypeError):
        read(Passed(0, "i64"))
