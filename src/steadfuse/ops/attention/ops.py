"""`steadfuse.attention`, and what explains its choice of backend."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from steadfuse.ops.attention import arguments, checks, planned, reference, selection, vendors
from steadfuse.ops.attention.problem import THD, Problem, to_bhsd
from steadfuse.runtime.autograd import constant

Layout = Literal["bshd", "sbhd", "bhsd", "thd"]
Diagonal = Literal["bottom_right", "top_left"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Layout = "bshd",
    causal: bool | Diagonal = False,
    window: tuple[int | None, int | None] | None = None,
    sink: Tensor | float | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    diagonal: Diagonal | None = None,
    out_layout: Layout | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
) -> Any:
    """softmax(scale * q @ k.T + bias) @ v, in memory linear in the sequence.

    With z the logits, a key's weight is exp(z_j) / (exp(sink) + sum of exp(z_k) over the visible
    k). A query that sees nothing, or is padding, gives zeros. Backward saves the inputs, the
    output and up to three fp32 values for each query and head.

    Args:
        q: float16, bfloat16 or float32, with any strides.
        k: Its heads divide q's: query head n uses key head n // (heads / key heads).
        v: As k, with its own head size. On a GPU, head sizes go up to 256.
        layout: The order of batch, sequence, heads and features. "thd" packs sequences end to end.
        causal: Hides the keys after the diagonal. With True or "bottom_right" the last query is
            at the last key; with "top_left" the first is at the first.
        window: (left, right): how many keys before and after the diagonal are visible. -1 or None
            sets no limit.
        sink: One logit for each head, or a number for all: 0 gives the off-by-one softmax.
        scale: By default, q's head size to the power -0.5.
        mask: bool or uint8, broadcastable to [batch, heads, queries, keys]. True hides.
        bias: Broadcastable likewise. For both, packed sequences are a batch of one.
        alibi_slopes: [heads] or [batch, heads]. Subtracts slope * distance from the diagonal.
        dropout: The share of weights set to zero, drawn from the device's generator.
        cu_seqlens_q: The running sum of the sequences' lengths, from 0. In a dense layout it marks
            padding at the end of each batch entry.
        cu_seqlens_kv: The same for keys. By default `cu_seqlens_q`, if q and k are equally long.
        cu_seqlens_q_padded: Where each packed sequence starts, if there are gaps between them.
        cu_seqlens_kv_padded: The same for keys. It takes its default with `cu_seqlens_kv`.
        diagonal: Where a window or ALiBi is anchored without `causal`. By default bottom right.
        out_layout: By default `layout`.
        return_lse: Also returns the log of each row's denominator, which is differentiable: fp32
            [batch, heads, queries], or [heads, tokens].
        return_max_logit: Also returns each head's largest visible logit, in fp32.
        backend: Forces "triton", "cudnn", "flash" or "reference". See `explain_attention`.

    Returns:
        A contiguous tensor like q but with v's head size, or a tuple of it and what was asked for.
    """
    p = _problem(
        (q, k, v),
        (layout, out_layout),
        arguments.band(causal, window, diagonal),
        (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        (scale, sink, mask, bias, alibi_slopes, dropout, return_max_logit),
    )
    request = arguments.request_of(p, return_lse)
    select = selection.select if is_dynamo_compiling() else selection.select_cached
    chosen = select(request, selection.Facts(*_facts(p.q.device)), backend)

    if chosen in vendors.VENDORS:
        _check(p)
        return vendors.attend(chosen, p, request.training)

    if p.dropout:
        p = p.seeded(torch.randint(1 << 31, (2,), dtype=torch.int32, device=p.q.device))
    if backend == "reference":
        _check(p)
        out, lse, details = reference.forward(*p)
    else:  # Away from a GPU, the op itself runs the reference.
        out, lse, details = planned.forward(*p)

    if not (return_lse or return_max_logit):
        return out
    results = [out]
    if return_lse:
        results.append(lse[0] if p.layout == THD else lse)
    if return_max_logit:
        peaks = details[1].transpose(0, 1).flatten(1)
        results.append(torch.nn.functional.pad(peaks, (0, 1), value=-torch.inf).amax(1))
    return tuple(results)


def explain_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> selection.Explanation:
    """Which backend `attention` would choose for these arguments, and why not each other one.

    It computes nothing. Print the result, or read its `backend`.
    """
    bound = inspect.signature(attention).bind(q, k, v, **options)
    bound.apply_defaults()

    def given(names: str) -> tuple[Any, ...]:
        return tuple(bound.arguments[name] for name in names.split())

    p = _problem(
        (q, k, v),
        given("layout out_layout"),
        arguments.band(*given("causal window diagonal")),
        given("cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded"),
        given("scale sink mask bias alibi_slopes dropout return_max_logit"),
    )
    _check(p)
    return_lse, backend = given("return_lse backend")
    request = arguments.request_of(p, return_lse)
    return selection.explain(request, selection.facts_of(q.device), backend)


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The slopes of Press et al., in fp32: 2^(-8k/n) for the largest power of two n of the heads,
    and for the others the slopes half-way between those."""
    if heads < 1:
        raise ValueError(f"heads must be at least 1, got {heads}")
    n = 1 << (int(heads).bit_length() - 1)
    k = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(k <= n, k, k - n - 0.5) * (-8 / n))


@constant
def _facts(device: torch.device) -> tuple[Any, ...]:
    return tuple(selection.facts_of(device))


def _check(p: Problem) -> None:
    planned.SIGNATURE.device(p)
    checks.check_problem(p)


def _problem(qkv: Any, layouts: Any, band: Any, sequences: Any, terms: Any) -> Problem:
    layout = arguments.layout_code("layout", layouts[0])
    out_layout = layout if layouts[1] is None else arguments.layout_code("out_layout", layouts[1])
    q, k, v = arguments.operands(qkv[0], qkv[1], qkv[2], layout)
    scale, sink, mask, bias, slopes, dropout, max_logit = terms
    scale = None if scale is None else arguments.number("scale", scale)
    _, heads, queries, _ = to_bhsd(q.shape, layout, 1)
    if sink is not None and not isinstance(sink, Tensor):
        sink = q.new_full((heads,), arguments.number("sink", sink), dtype=torch.float32)
    sums, kv_sums, starts, kv_starts = sequences
    if kv_sums is None and sums is not None and to_bhsd(k.shape, layout, 1)[2] == queries:
        sequences = sums, sums, starts, starts if kv_starts is None else kv_starts
    last = (mask, bias, slopes, None, arguments.number("dropout", dropout), bool(max_logit))
    fields: Any = (q, k, v, layout, out_layout, *band, scale, sink, *sequences, *last)
    p = Problem(*fields)
    arguments.check_options(p)
    return p
