"""Makes layers, and runs their steps."""

import torch
from support import DEVICE, like

import steadfuse as sf


def layer(recipe, k=48, n=40, dtype=torch.bfloat16, **options):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        return sf.nn.Linear(k, n, recipe=recipe, dtype=dtype, **options).to(DEVICE)


def step(module, x, call=None, dy=None):
    """The output, then the gradients of the input and of each parameter."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = (call or module)(x)
    y.backward(like(y) if dy is None else dy)
    return [y.detach(), x.grad, *(p.grad for p in module.parameters())]


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
