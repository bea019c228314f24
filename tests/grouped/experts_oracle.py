"""Grouped layers as loops over the groups, in any dtype, with autograd's gradients."""

import torch
from support import DEVICE, assert_accurate, like, randn

import steadfuse as sf

GPT_OSS = sf.SwiGLU(interleave=1, alpha=1.702, limit=1.55, offset=1.0)  # A limit that is reached


def on_device(splits):
    return torch.tensor(splits, device=DEVICE)


def weights(groups, n, k, dtype=torch.bfloat16, transposed=False):
    weight = (randn(groups, n, k) / max(k, 1) ** 0.5).to(dtype)
    return weight.mT.contiguous().mT if transposed else weight


def each_group(function, x, splits, *per_row):
    """`function` takes a group's number and its rows. Further rows give zeros."""
    parts = zip(*(t[: sum(splits)].split(splits) for t in (x, *per_row)), strict=True)
    y = torch.cat([function(g, *rows) for g, rows in enumerate(parts)])
    return torch.cat([y, y.new_zeros(len(x) - len(y), y.shape[1])])


def linear(x, weight, splits, bias=None):
    def one(g, rows):
        return torch.nn.functional.linear(rows, weight[g], None if bias is None else bias[g])

    return each_group(one, x, splits)


def activate(z, form):
    run = form.interleave or z.shape[1] // 2
    is_gate = torch.arange(z.shape[1], device=z.device) // run % 2 == 0
    gate, up = z[:, is_gate], z[:, ~is_gate]
    if form.limit is not None:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return gate * (form.alpha * gate).sigmoid() * (up + form.offset)


def mlp(x, scale, w1, w2, b1=None, b2=None, *, splits, form):
    return scale[:, None] * linear(activate(linear(x, w1, splits, b1), form), w2, splits, b2)


def moe(x, routing, w1, w2, b1=None, b2=None, *, index, form):
    token, choice = torch.cat([(index == e).nonzero() for e in range(len(w1))]).T
    splits = [int((index == e).sum()) for e in range(len(w1))]
    y = mlp(x[token], routing[token, choice], w1, w2, b1, b2, splits=splits, form=form)
    return x.new_zeros(len(x), y.shape[1]).index_add(0, token, y)


def fused_moe(x, routing, w1, w2, b1=None, b2=None, *, index, form, **options):
    return sf.moe(
        x, index, routing, w1, w2, gate_up_bias=b1, down_bias=b2, activation=form, **options
    )


def fused_mlp(x, scale, *parameters, splits, form, **options):
    groups, hidden, features = parameters[1].shape
    module = sf.nn.GroupedMLP(
        groups, hidden, features, len(parameters) > 2, DEVICE, activation=form, **options
    )
    named = dict(
        zip(["fc1.weight", "fc2.weight", "fc1.bias", "fc2.bias"], parameters, strict=False)
    )
    return torch.func.functional_call(module, named, (x, on_device(splits), scale))


def expert_parameters(
    experts, hidden, features, dtype=torch.bfloat16, bias=False, transposed=False
):
    sizes = [(2 * features, hidden), (hidden, features)]
    biases = [randn(experts, n, dtype=dtype) for n, _ in sizes] * bias
    return [*(weights(experts, n, k, dtype, transposed) for n, k in sizes), *biases]


def coarse(x, gate_up, bias=None):
    """Makes z exact in any dtype. The gradient jumps at the limit, so a rounding there would
    outweigh every other error."""
    x.copy_(x.round().clamp(-1, 1))
    for t in (gate_up, bias):
        if t is not None:
            t.copy_((t * 8).round() / 8)


def choices(tokens, experts, k):
    return torch.rand(tokens, experts).argsort(1)[:, :k].to(DEVICE)


def results(call, tensors, dtype=None):
    """The output and each gradient, for an incoming gradient that any dtype holds exactly."""
    leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]
    y = call(*leaves)
    dy = (like(y.float()) * 16).round().to(y.dtype) / 16
    return [y.detach(), *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def assert_as_accurate_as_pytorch(fused, plain, tensors):
    all_three = (
        results(fused, tensors),
        results(plain, tensors),
        results(plain, tensors, torch.double),
    )
    for i, (ours, theirs, exact) in enumerate(zip(*all_three, strict=True)):
        assert ours.shape == exact.shape
        if exact.numel():
            assert_accurate(f"result {i}", ours, theirs, exact)


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())
