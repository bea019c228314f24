"""Every op joins the contract here: a function of tensors, and a maker of its arguments."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from support import DEVICE, coin, randn

import steadfuse as sf

ops = torch.ops.steadfuse


class Subject(NamedTuple):
    name: str
    call: Callable  # Tensors to a tensor. Differentiable in each floating-point argument.
    make: Callable  # (batch, length) to its arguments. Either may be 0.
    layer: bool = False  # It follows autocast, and its gradients are not those of a single op.


def scores(batch, n):
    return randn(batch, 2, 5, n, dtype=torch.bfloat16)


def squares(batch, n):
    return randn(batch, n, n, dtype=torch.float16)


def op_pair(name, make, *more):
    forward, backward = getattr(ops, f"{name}_forward"), getattr(ops, f"{name}_backward")
    return [
        Subject(
            f"{name}_forward",
            lambda *tensors: forward(*tensors, 0.5),
            lambda b, n: [make(b, n), *(other(b, n) for other in more)],
        ),
        Subject(
            f"{name}_backward",
            lambda dy, y: backward(dy, y, 0.5),
            lambda b, n: [make(b, n), make(b, n).softmax(-1)],
        ),
    ]


def heads(batch, n):
    return [randn(batch, n, h, 16, dtype=torch.bfloat16) for h in (2, 1, 1)]


def packed(batch, n):
    starts = torch.arange(batch + 1, dtype=torch.int32, device=DEVICE) * n
    return [*(x.flatten(0, 1) for x in heads(batch, n)), starts, randn(2)]


def experts(batch, n):
    rows = (torch.arange(2 * batch * n, device=DEVICE) % 5 % 2).view(batch, n, 2)
    shapes = [(batch, n, 32), (batch, n, 2), (2, 80, 32), (2, 32, 40), (2, 80)]
    return [rows, *(randn(*shape, dtype=torch.bfloat16) / 4 for shape in shapes)]


def groups(batch, n):
    shapes = [(batch, n, 32), (2, 40, 32), (2, 40)]
    splits = torch.tensor([n // 3, batch * n // 2], device=DEVICE)
    return [splits, *(randn(*shape, dtype=torch.bfloat16) for shape in shapes)]


def rows(count, vectors=0):
    def make(batch, n):
        shapes = [(batch, 5, n)] * count + [(n,)] * vectors
        return [randn(*shape, dtype=torch.bfloat16) for shape in shapes]

    return make


def turned(x, turns):
    angles = turns / 16.0
    return sf.rope(x, angles.cos(), angles.sin())


SUBJECTS = [
    Subject("rms_norm", sf.rms_norm, rows(1, 1)),
    Subject(
        "layer_norm",
        lambda x, residual, *parameters: torch.mul(
            *sf.layer_norm(x, *parameters, residual=residual)
        ),
        rows(2, 2),
    ),
    Subject("swiglu", sf.swiglu, rows(2)),
    Subject(
        "rope", turned, lambda b, n: [heads(b, n)[0], torch.randint(99, (b, n, 8), device=DEVICE)]
    ),
    *op_pair("scaled_softmax", scores),
    *op_pair("scaled_masked_softmax", scores, lambda b, n: coin(b, 1, 5, n)),
    *op_pair("scaled_upper_triang_masked_softmax", squares),
    *op_pair("scaled_aligned_causal_masked_softmax", scores),
    Subject(
        "softmax",
        lambda x, mask, sink: sf.softmax(x, 0.5, mask=mask, causal=True, sink=sink),
        lambda b, n: [scores(b, n), coin(b, 1, 1, n), randn(2)],
    ),
    Subject(
        "FusedScaleMaskSoftmax",
        lambda x, mask, module=sf.nn.FusedScaleMaskSoftmax(): module(  # noqa: B008
            x, mask, "padding_causal_bottom_right", 0.5
        ),
        lambda b, n: [scores(b, n), coin(b, 1, 5, n)],
    ),
    Subject(
        "attention",
        lambda q, k, v, mask, bias: sf.attention(q, k, v, causal=True, mask=mask, bias=bias),
        lambda b, n: [*heads(b, n), coin(b, 1, 1, n), randn(1, 2, n, n)],
    ),
    Subject(
        "packed attention",
        lambda q, k, v, starts, sink: sf.attention(
            q, k, v, layout="thd", cu_seqlens_q=starts, window=(9, 0), sink=sink
        ),
        packed,
    ),
    Subject(
        "transpose_to_bhsd",
        lambda x: sf.multi_tensor.transpose_to_bhsd([x, None, x], "sbhd", 8)[2],
        lambda b, n: [randn(n, b, 2, 5, dtype=torch.float16)],
    ),
    Subject(
        "grouped_linear",
        lambda splits, x, weight, bias: sf.grouped_linear(x, weight, splits, bias),
        groups,
        layer=True,
    ),
    Subject(
        "moe",
        lambda index, x, weights, gate_up, down, bias: sf.moe(
            x, index, weights, gate_up, down, gate_up_bias=bias
        ),
        experts,
        layer=True,
    ),
]
