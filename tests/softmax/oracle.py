"""Softmax from its definition, sharing no code with the package."""

import torch
from support import DEVICE, assert_accurate

import steadfuse as sf


def hidden_entries(shape, mask=None, causal=False):
    hidden = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
    if causal:
        n_queries, n_keys = shape[-2:]
        shift = 0 if causal == "top_left" else n_keys - n_queries
        hidden |= ~torch.ones(n_queries, n_keys, dtype=torch.bool, device=DEVICE).tril(shift)
    return hidden if mask is None else hidden | (mask != 0)


def plain_softmax(x, scale=1.0, mask=None, causal=False, sink=None):
    hidden = hidden_entries(x.shape, mask, causal)
    empty = hidden.all(-1, keepdim=True)
    z = (x * scale).masked_fill(hidden & ~empty, -torch.inf)
    if sink is not None:
        z = torch.cat([z, sink.to(z.dtype).view(-1, 1, 1).expand(*z.shape[:-1], 1)], -1)
    return z.softmax(-1)[..., : x.shape[-1]].masked_fill(empty, 0)


def with_gradients(function, x, dy, sink=None, **settings):
    leaves = [t.detach().requires_grad_() for t in (x, sink) if t is not None]
    y = function(leaves[0], sink=None if sink is None else leaves[1], **settings)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def check(x, dy=None, function=sf.softmax, sink=None, **settings):
    """Checks the output and each gradient by the accuracy rule, and returns them."""
    dy = torch.randn(x.shape).to(x) if dy is None else dy
    ours = with_gradients(function, x, dy, sink, **settings)
    plain = with_gradients(plain_softmax, x, dy, sink, **settings)
    wide_sink = None if sink is None else sink.double()
    exact = with_gradients(plain_softmax, x.double(), dy.double(), wide_sink, **settings)

    # The gradients are differences, so their rounding is that of the terms.
    terms = (exact[0] * dy).abs()
    assert_accurate("y", ours[0], plain[0], exact[0])
    assert_accurate("dx", ours[1], plain[1], exact[1], terms * settings.get("scale", 1.0))
    if sink is not None:
        terms = (terms.sum(-1) * (1 - exact[0].sum(-1))).sum((0, 2))
        assert_accurate("dsink", ours[2].to(x.dtype), plain[2].to(x.dtype), exact[2], terms)
    hidden = hidden_entries(x.shape, settings.get("mask"), settings.get("causal"))
    assert not ours[0][hidden].any()
    assert not ours[1][hidden].any()
    return ours
