"""The arguments of the planned ops, and their results' shapes. Safe on symbolic sizes.

The public functions have checked what users can get wrong.
"""

from typing import Any, NamedTuple

import torch

from steadfuse.ops.quant.checks import NOTHING, members_of
from steadfuse.ops.swiglu.form import Gate
from steadfuse.runtime.plan import Output, TensorLike

MOST_PAIRS = 1 << 29


class Product(NamedTuple):
    """Each member's rows of x by its weight.

    Without scales the weight is [members, n, k]. With them, both are usages of groups, the weight's
    of its matrices one after another.
    """

    x: Any
    x_scales: Any
    x_kind: int
    weight: Any
    weight_scales: Any
    columnwise: bool  # Which usage that is
    weight_kind: int
    splits: Any
    n: int
    k: int
    backward: bool
    dtype: torch.dtype  # Of the results
    bias: Any
    row_scale: Any

    def rows(self) -> int:
        rows: int = self.x.shape[0]
        members_of(self.splits, rows)
        return rows


PRODUCT = (
    "Tensor x, Tensor? x_scales, int x_kind, Tensor weight, Tensor? weight_scales, "
    "bool columnwise, int weight_kind, Tensor splits, SymInt n, SymInt k, bool backward, "
    "ScalarType dtype, Tensor? bias, Tensor? row_scale"
)


class Outer(NamedTuple):
    """a^T b over each member's rows. With scales, both are columnwise usages of groups."""

    a: Any
    a_scales: Any
    a_kind: int
    b: Any
    b_scales: Any
    b_kind: int
    splits: Any
    rows: int

    def shape(self) -> tuple[int, int, int]:
        axis = int(self.a_scales is None)
        return self.splits.shape[0], self.a.shape[axis], self.b.shape[axis]


OUTER = (
    "Tensor a, Tensor? a_scales, int a_kind, Tensor b, Tensor? b_scales, "
    "int b_kind, Tensor splits, SymInt rows"
)


def is_transposed(strides: tuple[int, ...]) -> bool:
    """Whether a stack of matrices is stored by columns."""
    return strides[1] == 1 and strides[2] != 1


def gated_arguments(args: tuple[Any, ...]) -> tuple[Product, Gate, tuple[Any, ...]]:
    first, second = len(Product._fields), len(Product._fields) + len(Gate._fields)
    return Product(*args[:first]), Gate(*args[first:second]), args[second:]


def product(*args: Any) -> list[Output]:
    p = Product(*args[:-1])
    return [Output((p.rows(), p.n), p.dtype)]


def gated(*args: Any) -> list[Output]:
    """h and z"""
    p, _, (keep_z,) = gated_arguments(args)
    z = Output((p.rows(), p.n), p.dtype)
    return [Output((p.rows(), p.n // 2), p.dtype), z if keep_z else NOTHING]


def gate_gradient(*args: Any) -> list[Output]:
    """z's gradient, h, and the row scale's gradient"""
    p, _, (z, need_h, need_scale) = gated_arguments(args)
    return [
        Output(z.shape, p.dtype),
        Output((p.rows(), p.n), p.dtype) if need_h else NOTHING,
        Output((p.rows(),), torch.float32) if need_scale else NOTHING,
    ]


def outer(*args: Any) -> list[Output]:
    (members, m, n), (transposed, dtype) = Outer(*args[:-2]).shape(), args[-2:]
    step: Any = torch.sym_max(m, 1)
    strides = (step * torch.sym_max(n, 1), 1, step) if transposed else None
    return [Output((members, m, n), dtype, strides)]


def route(index: TensorLike, weights: TensorLike, experts: int) -> list[Output]:
    """The splits, each row's token, each pair's row, and each row's weight"""
    pairs = index.shape[0] * index.shape[1]
    if pairs > MOST_PAIRS:
        raise ValueError(f"index has at most {MOST_PAIRS} entries, got shape {list(index.shape)}")
    whole = [Output(shape, torch.int32) for shape in ((experts,), (pairs,), index.shape)]
    return [*whole, Output((pairs,), weights.dtype)]


def combine(x: TensorLike, rows: TensorLike) -> list[Output]:
    return [Output((rows.shape[0], x.shape[1]), x.dtype)]


def spread(x: TensorLike, rows: TensorLike) -> list[Output]:
    return [Output((rows.shape[0] * rows.shape[1], x.shape[1]), x.dtype)]
