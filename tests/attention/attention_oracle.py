"""Attention written out one sequence at a time, and the check of a call against it."""

import itertools
import math

import torch
from support import DEVICE, assert_accurate, randn

import steadfuse as sf
from steadfuse.ops.attention.reference import kept

DIFFERENTIABLE = ("q", "k", "v", "sink", "bias")


def to_bhsd(x, layout):
    return x.transpose(0, 1)[None] if layout == "thd" else torch.einsum(f"{layout}->bhsd", x)


def from_bhsd(x, layout):
    return x[0].transpose(0, 1) if layout == "thd" else torch.einsum(f"bhsd->{layout}", x)


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def inputs(batch, heads, queries, keys=None, d=(32, 32), layout="bshd", dtype=torch.bfloat16):
    """`heads` is (query heads, key heads)."""
    keys = queries if keys is None else keys
    sizes = {
        "q": (heads[0], queries, d[0]),
        "k": (heads[1], keys, d[0]),
        "v": (heads[1], keys, d[1]),
    }
    tensors = {name: randn(batch, *size, dtype=dtype) for name, size in sizes.items()}
    return {name: from_bhsd(x, layout).contiguous() for name, x in tensors.items()} | {
        "layout": layout
    }


def _spans(call, side, batch, tokens):
    """(batch entry, slice of tokens) of each sequence."""
    sums = call.get(f"cu_seqlens_{side}")
    lengths = [tokens] * batch if sums is None else sums.diff().tolist()
    if call["layout"] != "thd":
        return [(entry, slice(0, n)) for entry, n in enumerate(lengths)]
    starts = call.get(f"cu_seqlens_{side}_padded", sums).tolist()
    return [(0, slice(start, start + n)) for start, n in zip(starts, lengths, strict=False)]


def written_out(call, keep=None):
    """The output, the log-sum-exp and the largest logits, computed in q's dtype."""
    q, k, v = (to_bhsd(call[name], call["layout"]) for name in "qkv")
    batch, heads, queries, d = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    shape = (batch, heads, queries, k.shape[2])
    sink = call.get("sink", q.new_full((heads,), -math.inf)).to(q.dtype)
    left, right = call.get("window", (-1, -1))
    right = 0 if call.get("causal") else right
    out = q.new_zeros(*shape[:3], v.shape[3])
    lse = sink[:, None].expand(shape[:3]).clone()
    largest = q.new_full((heads,), -math.inf)

    q_spans, kv_spans = _spans(call, "q", batch, queries), _spans(call, "kv", batch, shape[3])
    for (entry, rows), (_, cols) in zip(q_spans, kv_spans, strict=True):
        block = (entry, slice(None), rows, cols)
        z = q[entry, :, rows] @ k[entry, :, cols].mT * call.get("scale", d**-0.5)
        n, m = z.shape[1:]
        offset = 0 if "top_left" in (call.get("causal"), call.get("diagonal")) else m - n
        ahead = (torch.arange(m) - torch.arange(n)[:, None] - offset).to(z.device)
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        if "bias" in call:
            z = z + call["bias"].expand(shape)[block].to(z.dtype)
        if "alibi_slopes" in call:
            slopes = call["alibi_slopes"].expand(shape[:2])[entry, :, None, None]
            z = z - (slopes.to(torch.promote_types(z.dtype, slopes.dtype)) * ahead.abs()).to(
                z.dtype
            )
        if "mask" in call:
            hidden = hidden | call["mask"].expand(shape)[block]
        z = z.masked_fill(hidden, -math.inf)
        if z.numel():
            largest = largest.maximum(z.detach().amax((1, 2)))
        z = torch.cat([z, sink[:, None, None].expand(heads, n, 1)], -1)
        empty = z.isneginf().all(-1, keepdim=True)
        z = z.masked_fill(empty, 0)
        weights = z.softmax(-1).masked_fill(empty, 0)[..., :-1]
        if keep is not None:
            weights = weights * keep[block] / (1 - call["dropout"])
        out[entry, :, rows] = weights @ v[entry, :, cols]
        lse[entry, :, rows] = z.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    out = from_bhsd(out, call.get("out_layout", call["layout"]))
    return out, lse[0] if call["layout"] == "thd" else lse, largest


def _evaluate(function, call, dtype=None):
    """Every result and gradient by name. Infinite values are replaced, so that they compare."""
    leaves = {name: call[name].detach() for name in DIFFERENTIABLE if name in call}
    leaves = {name: x.to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    results = function(call | leaves)
    generator = torch.Generator().manual_seed(1)
    loss = sum(x.flatten()[:0].sum() for x in leaves.values())
    for name in {"out", "lse"} & set(results):
        result = results[name].where(results[name] != -math.inf, 0)
        generator.manual_seed(len(name) + ord(name[0]))
        weights = torch.randn(result.shape, generator=generator).to(DEVICE, call["q"].dtype)
        loss = loss + (result.to(dtype or torch.float32) * weights).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    named = results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach().where(x != -math.inf, -7) for name, x in named.items()}


def _terms(name, call, exact):
    """The size whose rounding is allowed, where terms larger than the result cancel in it.

    Every fused attention takes delta from the rounded output. That shows where one key has nearly
    all of a row's weight, so that dS is nearly zero. And the sink's gradient is so few values that
    luck decides PyTorch's error.
    """
    rows = to_bhsd(exact["out"], call.get("out_layout", call["layout"])).norm(dim=-1)
    size = exact[name].abs().max()
    if call["q"].dtype == torch.float32 and "sink" in call:
        # Under a large sink one weight can outweigh all others. Its exponent's rounding, which is
        # up to half the exponent in units of eps, then scales a whole row.
        size = size.maximum(exact[name].norm(dim=-1).max() * call["sink"].max() / 8)
    if name in ("dq", "dk"):
        scale = abs(call.get("scale", call["q"].shape[-1] ** -0.5))
        ratio = (call["q"].shape[-1] / call["v"].shape[-1]) ** 0.5
        return size.maximum(scale * ratio * rows.square().norm() / 2)
    if name == "dbias":
        return size.maximum(rows.norm() / 2)
    if name == "dsink":
        wide = call | {name: call[name].double() for name in "qkv"}
        exponent = call["sink"][:, None] - written_out(wide)[1]
        # In fp32, the exponent's own rounding shows too.
        share = exponent.exp() * (1 - exponent / 4 * (call["q"].dtype == torch.float32))
        return size.maximum((share * (rows + ("lse" in exact))).norm())
    return size


def check(call, backend=None):
    """Holds the results and each gradient to the accuracy rule, and returns them."""
    wanted = ["out", *(name for name in ("lse", "max_logit") if call.get(f"return_{name}"))]
    keep = None
    if call.get("dropout"):
        torch.manual_seed(3)
        seed = torch.randint(1 << 31, (2,), dtype=torch.int32, device=DEVICE)
        q, k = (to_bhsd(call[name], call["layout"]) for name in "qk")
        keep = kept(seed, call["dropout"], (*q.shape[:3], k.shape[2]))

    def ours(call):
        torch.manual_seed(3)
        results = sf.attention(**call, backend=backend)
        return dict(zip(wanted, results if wanted[1:] else [results], strict=True))

    def theirs(call):
        results = zip(("out", "lse", "max_logit"), written_out(call, keep), strict=True)
        return {name: x for name, x in results if name in wanted}

    got, plain = _evaluate(ours, call), _evaluate(theirs, call)
    exact = _evaluate(theirs, call, torch.float64)
    assert got["out"].dtype == call["q"].dtype
    for name, value in got.items():
        assert value.shape == exact[name].shape, name
        if value.numel():
            value = value.to(call["q"].dtype)
            terms = _terms(name, call, exact)
            assert_accurate(name, value, plain[name].to(value.dtype), exact[name], terms)
    return got
