"""Attention in plain PyTorch, in fp32 and with the whole score matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.attention import checks, hashing
from steadfuse.ops.attention.problem import (
    THD,
    UNBOUNDED,
    Problem,
    Sizes,
    sizes_of,
    view_as_bhsd,
    view_from_bhsd,
)

_WORD = 0xFFFFFFFF


class _Tokens(NamedTuple):
    """For each token of each batch entry."""

    sequence: Tensor
    position: Tensor  # Within its sequence
    real: Tensor
    lengths: Tensor  # Of each sequence, between those of two empty ones


def _tokens(p: Problem, n: Sizes, count: int, cumulative: Any, padded: Any) -> _Tokens:
    index = torch.arange(count, device=p.q.device)[None]
    lengths = index.new_full((n.batch,), count) if cumulative is None else cumulative.diff()
    lengths = torch.nn.functional.pad(lengths.clamp(0, count), (1, 1))
    if p.layout == THD:
        starts = (cumulative if padded is None else padded).long().contiguous()
        sequence = torch.searchsorted(starts, index, right=True)
        position = index - torch.nn.functional.pad(starts, (1, 0))[sequence]
    else:
        sequence, position = torch.arange(n.batch, device=p.q.device)[:, None] + 1, index
    return _Tokens(sequence, position, position < lengths[sequence], lengths)


class _Terms(NamedTuple):
    """All bhsd and fp32, with a key head for each query head and zeros for padding."""

    q: Tensor
    k: Tensor
    v: Tensor
    logits: Tensor
    keep: Tensor | float  # Dropout's factor
    real: Tensor  # Of the queries


def _terms(p: Problem) -> _Terms:
    n = sizes_of(p)
    queries = _tokens(p, n, n.queries, p.cu_seqlens_q, p.cu_seqlens_q_padded)
    keys = _tokens(p, n, n.keys, p.cu_seqlens_kv, p.cu_seqlens_kv_padded)
    real_q, real_k = queries.real[:, None, :, None], keys.real[:, None, :, None]
    q = view_as_bhsd(p.q, p.layout).float().where(real_q, 0)
    k, v = (
        view_as_bhsd(x, p.layout)
        .float()
        .where(real_k, 0)
        .repeat_interleave(n.heads // n.kv_heads, 1)
        for x in (p.k, p.v)
    )

    offset = 0 if p.top_left else (keys.lengths - queries.lengths)[queries.sequence]
    ahead = keys.position[:, None, None, :] - (queries.position + offset)[:, None, :, None]
    same = queries.sequence[:, None, :, None] == keys.sequence[:, None, None, :]
    visible = same & real_q & real_k.mT
    if p.left != UNBOUNDED:
        visible = visible & (ahead >= -p.left)
    if p.right != UNBOUNDED:
        visible = visible & (ahead <= p.right)
    if p.mask is not None:
        visible = visible & (p.mask == 0)

    logits = _product(q, k.mT) * p.score_scale()
    if p.bias is not None:
        logits = logits + p.bias
    if p.alibi_slopes is not None:
        logits = logits - p.alibi_slopes.float()[..., None, None] * ahead.abs()
    keep = 1.0 if p.seed is None else kept(p.seed, p.dropout, logits.shape) / (1 - p.dropout)
    return _Terms(q, k, v, logits.where(visible, -torch.inf), keep, real_q)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_meta:  # It has no autocast to turn off.
        return a @ b
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * hashing.FIRST & _WORD
    x = (x ^ (x >> 15)) * (hashing.SECOND - 2**32) & _WORD  # The same bits, within int64
    return x ^ (x >> 16)


def kept(seed: Tensor, dropout: float, shape: Any) -> Tensor:
    """Which of [batch, heads, queries, keys] dropout keeps."""
    batch, heads, queries, keys = shape
    matrices, rows, cols = (
        torch.arange(count, device=seed.device) for count in (batch * heads, queries, keys)
    )
    matrix = _mix(seed[0] + matrices.view(batch, heads, 1)) ^ seed[1]
    entry = _mix(_mix(matrix + rows)[..., None] + cols * hashing.STEP)
    return entry >> 3 >= hashing.threshold(dropout)


def _finite(x: Tensor) -> Tensor:
    return x.where(x != -torch.inf, 0)


def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    p = Problem(*args)
    t = _terms(p)
    logits = torch.nn.functional.pad(t.logits, (0, 1), value=-torch.inf)  # Never an empty row
    peak = logits.detach().amax(-1)
    if p.sink is not None:
        column = p.sink.float()[:, None, None].expand(*peak.shape, 1)
        logits = torch.cat([t.logits, column], -1)
    top = logits.detach().amax(-1)
    weights = (logits - _finite(top)[..., None]).exp()
    total = weights.sum(-1)
    total = total.where(total != 0, 1)
    out = _product(weights[..., :-1] / total[..., None] * t.keep, t.v)
    lse = (top + total.log()).where(top != -torch.inf, -torch.inf)
    details = torch.stack([(_finite(lse) - _finite(top)).exp() / total, peak]).detach()
    out = view_from_bhsd(out.where(t.real, 0), p.out_layout).to(p.q.dtype).contiguous()
    return out, lse, details[: 2 if p.max_logit or not p.is_plain() else 0]


def backward(*args: Any) -> tuple[Tensor, ...]:
    dout, dlse, _, lse, details, bias_grad = args[:6]
    p = Problem(*args[6:])
    t, n = _terms(p), sizes_of(p)
    dlse = 0 if dlse is None else dlse.where(lse != -torch.inf, 0)[..., None]
    lse, gain = _finite(lse), 1 if p.is_plain() else details[0][..., None]
    dout = view_as_bhsd(dout, p.out_layout).float().where(t.real, 0)
    probs = (t.logits - lse[..., None]).exp() * gain
    dprobs = _product(dout, t.v.mT) * t.keep
    delta = (probs * dprobs).sum(-1, keepdim=True) - dlse
    dlogits = probs * (dprobs - delta)

    dq = _product(dlogits, t.k) * p.score_scale()
    dk, dv = _product(dlogits.mT, t.q) * p.score_scale(), _product((probs * t.keep).mT, dout)
    dk, dv = (x.unflatten(1, (n.kv_heads, n.heads // n.kv_heads)).sum(2) for x in (dk, dv))
    dsink = dbias = lse.new_empty(0)
    if p.sink is not None:
        dsink = -((p.sink[:, None, None] - lse[..., None]).exp() * gain * delta).sum((0, 2, 3))
    if bias_grad:
        parts, *shape = checks.backward(*args)[-1].shape
        dbias = lse.new_zeros(parts, *shape)
        dlogits = dlogits.sum_to_size(n.batch, *shape)
        dbias.index_add_(0, torch.arange(n.batch, device=lse.device) % max(parts, 1), dlogits)
    return *(view_from_bhsd(x, p.layout) for x in (dq, dk, dv)), dsink, dbias


def backward_into(dq: Tensor, dk: Tensor, dv: Tensor, *args: Any) -> tuple[Tensor, ...]:
    gradients = backward(*args)
    for target, gradient in zip((dq, dk, dv), gradients, strict=False):
        target.copy_(gradient)
    return gradients[3:]


def add_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.logaddexp(lse, sink.float()[:, None])
    return out * (lse - joined).exp()[..., None], joined


def sink_gradient(dout: Tensor, out: Tensor, lse: Tensor, sink: Tensor) -> Tensor:
    delta = (dout.float() * out).sum(-1)
    return -((sink[:, None] - lse).exp() * delta).sum((0, 2))
