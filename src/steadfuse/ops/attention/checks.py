"""Validates attention's arguments and describes the results. Safe on symbolic sizes."""

from typing import Any

import torch

from steadfuse.ops.attention.problem import NAMES, THD, Problem, Sizes, from_bhsd, sizes_of, to_bhsd
from steadfuse.ops.softmax.checks import (
    check_alike,
    check_broadcasts,
    check_float,
    check_mask,
    check_sink,
)
from steadfuse.runtime.plan import Output, TensorLike

MOST_TOKENS = 1 << 29  # Positions and their differences stay within int32.
_FORMS = {"b": "batch", "s": "tokens", "t": "tokens", "h": "heads", "d": "features"}


def check_layout(name: str, x: TensorLike, layout: int) -> None:
    if len(x.shape) != len(NAMES[layout]):
        form = ", ".join([_FORMS[letter] for letter in NAMES[layout]])
        raise ValueError(
            f"{name} must be [{form}] for the layout {NAMES[layout]!r}, got shape {list(x.shape)}"
        )


def _check_operands(p: Problem) -> Sizes:
    for name, x in (("q", p.q), ("k", p.k), ("v", p.v)):
        check_layout(name, x, p.layout)
        check_float(name, x)
        if x.dtype != p.q.dtype:
            raise TypeError(f"{name} is {x.dtype}, but q is {p.q.dtype}")
    n = sizes_of(p)
    k_shape = to_bhsd(p.k.shape, p.layout, 1)
    if (
        k_shape != (n.batch, n.kv_heads, n.keys, n.d_qk)
        or to_bhsd(p.v.shape, p.layout, 1)[0] != n.batch
    ):
        raise ValueError(
            f"in the layout {NAMES[p.layout]!r}, k must have q's batch and features, and v all of "
            f"k's sizes but the features: got q {list(p.q.shape)}, k {list(p.k.shape)} and "
            f"v {list(p.v.shape)}"
        )
    if n.kv_heads == 0 or n.heads == 0 or n.heads % n.kv_heads != 0:
        raise ValueError(
            f"q's {n.heads} heads must be a positive multiple of k's {n.kv_heads}, in the layout "
            f"{NAMES[p.layout]!r}"
        )
    if n.d_qk == 0 or n.d_v == 0:
        raise ValueError(f"a head needs features, but q has {n.d_qk} and v has {n.d_v}")
    return n


def _check_sequences(p: Problem, n: Sizes) -> None:
    vectors = {
        "cu_seqlens_q": p.cu_seqlens_q,
        "cu_seqlens_kv": p.cu_seqlens_kv,
        "cu_seqlens_q_padded": p.cu_seqlens_q_padded,
        "cu_seqlens_kv_padded": p.cu_seqlens_kv_padded,
    }
    if p.layout == THD and (p.cu_seqlens_q is None or p.cu_seqlens_kv is None):
        missing = "cu_seqlens_q" if p.cu_seqlens_q is None else "cu_seqlens_kv"
        raise ValueError(f"the layout 'thd' needs {missing}")
    if p.layout == THD and (p.cu_seqlens_q_padded is None) != (p.cu_seqlens_kv_padded is None):
        raise ValueError(
            "cu_seqlens_q_padded and cu_seqlens_kv_padded go together: for a side without gaps, "
            "pass its cu_seqlens again"
        )
    for name, vector in vectors.items():
        if vector is None:
            continue
        if p.layout != THD and name.endswith("padded"):
            raise ValueError(f"{name} is for the layout 'thd', not {NAMES[p.layout]!r}")
        if vector.dtype != torch.int32 and vector.dtype != torch.int64:
            raise TypeError(f"{name} must be int32 or int64, got {vector.dtype}")
        if len(vector.shape) != 1 or vector.shape[0] == 0:
            raise ValueError(f"{name} must be [sequences + 1], got shape {list(vector.shape)}")
        entries = p.cu_seqlens_q.shape[0] if p.layout == THD else n.batch + 1
        if vector.shape[0] != entries:
            raise ValueError(
                f"{name} must have {entries} entries for {entries - 1} sequences, "
                f"got {vector.shape[0]}"
            )


def check_problem(p: Problem) -> Sizes:
    n = _check_operands(p)
    if (p.layout == THD) != (p.out_layout == THD):
        raise ValueError(
            f"out_layout {NAMES[p.out_layout]!r} cannot hold the layout {NAMES[p.layout]!r}"
        )
    _check_sequences(p, n)
    scores = Output((n.batch, n.heads, n.queries, n.keys), torch.float32)
    if p.sink is not None:
        check_sink(p.sink, n.heads)
    if p.mask is not None:
        check_mask(p.mask, scores)
    if p.bias is not None:
        check_float("bias", p.bias)
        check_broadcasts("bias", p.bias, scores.shape, "the scores'")
    if p.alibi_slopes is not None:
        check_float("alibi_slopes", p.alibi_slopes)
        check_broadcasts("alibi_slopes", p.alibi_slopes, (n.batch, n.heads), "[batch, heads],")
    if p.seed is not None:
        check_alike("seed", p.seed, "a seed", Output((2,), torch.int32))
    return n


def forward(*args: Any) -> list[Output]:
    """The output; the log-sum-exp; and if needed, two details of each row: the factor by which
    its weights make up for the rounding of that, and its largest logit."""
    p = Problem(*args)
    n = check_problem(p)
    rows = (n.batch, n.heads, n.queries)
    return [
        Output(from_bhsd((*rows, n.d_v), p.out_layout), p.q.dtype),
        Output(rows, torch.float32),
        Output((2 if p.max_logit or not p.is_plain() else 0, *rows), torch.float32),
    ]


def _bias_gradient(p: Problem, n: Sizes) -> Output:
    """The bias's shape, or one that sums to it where that would leave too few tiles for a GPU."""
    batch, heads, queries, keys = (1, 1, 1, 1, *p.bias.shape)[-4:]
    if queries != n.queries or keys != n.keys:
        return Output((n.batch, n.heads, queries, keys), torch.float32)
    if batch != n.batch:
        parts: Any = torch.sym_min(n.batch, 1 + (1 << 22) // (heads * queries * keys + 4096))
        return Output((parts, heads, queries, keys), torch.float32)
    return Output((batch, heads, queries, keys), p.bias.dtype)


def backward(
    dout: TensorLike, dlse: Any, out: Any, lse: Any, details: Any, bias_grad: bool, *args: Any
) -> list[Output]:
    """The gradients of q, k, v, the sink and the bias. One that is not wanted is empty."""
    p, expected = Problem(*args), forward(*args)
    given = {"out": out, "lse": lse, "details": details, "dout": dout, "dlse": dlse}
    for (name, x), like in zip(given.items(), expected * 2, strict=False):
        if x is not None:
            check_alike(name, x, "the forward pass's", like)
    nothing = Output((0,), torch.float32)
    return [
        *(Output(x.shape, x.dtype) for x in (p.q, p.k, p.v)),
        nothing if p.sink is None else Output(p.sink.shape, torch.float32),
        _bias_gradient(p, sizes_of(p)) if bias_grad else nothing,
    ]


def backward_into(dq: TensorLike, dk: TensorLike, dv: TensorLike, *args: Any) -> list[Output]:
    expected = backward(*args)
    for name, x, like in zip("qkv", (dq, dk, dv), expected, strict=False):
        check_alike(f"d{name}", x, name, like)
    return expected[3:]


def add_sink(out: Any, lse: TensorLike, sink: TensorLike) -> list[Output]:
    """The new output is laid out as the backend's was, since its backward pass expects that."""
    check_alike("lse", lse, "one for each row", Output(out.shape[:3], torch.float32))
    check_alike("sink", sink, "one for each head", Output(out.shape[1:2], sink.dtype))
    strides = out.stride() if isinstance(out, torch.Tensor) else out.strides
    return [Output(out.shape, out.dtype, strides), Output(lse.shape, lse.dtype)]


def sink_gradient(dout: TensorLike, out: TensorLike, *rest: Any) -> list[Output]:
    check_alike("dout", dout, "out", out)
    add_sink(out, *rest)
    return [Output(out.shape[1:2], torch.float32)]
