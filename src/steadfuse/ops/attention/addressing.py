"""Tensors and sizes in the forms that the attention kernels take."""

import math
from typing import Any

from steadfuse.ops.attention import hashing
from steadfuse.ops.attention.problem import THD, UNBOUNDED, Problem, Sizes, to_bhsd
from steadfuse.ops.layout.planning import (
    VECTOR,
    contiguous,
    divisor,
    in_vectors,
    outer_strides,
    vectorised,
)
from steadfuse.runtime.plan import Plan, TensorMeta

Operand = tuple[TensorMeta, int, int, int]


def as_bhsd(x: TensorMeta, layout: int) -> TensorMeta:
    return x._replace(shape=to_bhsd(x.shape, layout, 1), strides=to_bhsd(x.strides, layout, 0))


def operand(x: TensorMeta, unit: int = VECTOR) -> Operand:
    batch, head, token = outer_strides(x)
    return x, batch // unit, head // unit, token // unit


def destination(x: TensorMeta, features: int) -> Operand:
    if features % VECTOR:
        return operand(x, 1)
    if math.prod(x.shape) and not in_vectors(x):
        raise ValueError(f"a result needs aligned, dense rows, got strides {list(x.strides)}")
    return operand(x)


def operands(plan: Plan, *tensors: TensorMeta) -> list[Operand]:
    return [operand(x) for x in vectorised(plan, *tensors)]


def vector(x: TensorMeta | None) -> tuple[TensorMeta, int] | None:
    # Read one value at a time, so that a slice's alignment is no reason to compile.
    return x and (x._replace(aligned=False), x.strides[0])


def _broadcast(x: TensorMeta, rank: int) -> list[int]:
    strides = [s if n > 1 else 0 for n, s in zip(x.shape, x.strides, strict=True)]
    return [0] * (rank - len(strides)) + strides


def varies_by_query(x: TensorMeta | None) -> bool:
    return x is not None and _broadcast(x, 4)[2] != 0


def _score_term(x: TensorMeta | None, align: int) -> Any:
    if x is None:
        return None
    batch, head, query, key = _broadcast(x, 4)
    term = (x, batch // align, head // align, query // align, key)
    return term if key != 1 else term[:4] if query else term[:3]


def band(p: Problem, n: Sizes) -> tuple[int, int, int]:
    """(left, right, whether the diagonal is the bottom-right one), with both ends bounded."""
    far = max(n.queries, n.keys)
    left, right = (far if end == UNBOUNDED else min(end, far) for end in (p.left, p.right))
    return left, right, int(not p.top_left)


def sequences(p: Problem, n: Sizes) -> dict[str, Any]:
    def side(lengths: Any, starts: Any, tokens: int) -> Any:
        return vector(lengths), vector(starts or lengths), tokens

    return {
        "q_side": side(p.cu_seqlens_q, p.cu_seqlens_q_padded, n.queries),
        "kv_side": side(p.cu_seqlens_kv, p.cu_seqlens_kv_padded, n.keys),
        "count": p.cu_seqlens_q.shape[0] - 1 if p.layout == THD else n.batch,
        "PACKED": p.layout == THD,
    }


def scoring(plan: Plan, p: Problem, n: Sizes) -> dict[str, Any]:
    """What every kernel that works out scores takes, but for q, k and v."""
    strides = [s for x in (p.bias, p.mask) if x for s in _broadcast(x, 4)[:3]]
    align = 16 if strides and p.layout != THD and math.gcd(16, n.keys, *strides) == 16 else 1
    slopes = p.alibi_slopes and (p.alibi_slopes, *_broadcast(p.alibi_slopes, 2))
    seed = p.seed and contiguous(plan, p.seed)
    scale = float(p.score_scale())
    return {
        "terms": (scale, _score_term(p.bias, align), slopes, _score_term(p.mask, align)),
        "dropout": seed and (seed, hashing.threshold(p.dropout), 1 / (1 - p.dropout)),
        "sizes": (n.heads, n.queries, n.keys),
        "group": divisor(n.heads // n.kv_heads),
        "band": band(p, n),
        "D_QK": n.d_qk,
        "D_V": n.d_v,
        "PLAIN": p.is_plain(),
        "ALIGN": align,
    }
