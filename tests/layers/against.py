"""Holds a function and each of its gradients to the accuracy rule."""

import torch
from support import assert_accurate, like


def results(function, tensors):
    """Every output, and then each float's gradient."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    outputs = function(*tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # The same in any float
    incoming = [(like(y.double()) * 8 + 3).round().to(y.dtype) / 8 for y in outputs]
    leaves = [t for t in tensors if t.requires_grad]
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, incoming)]


def assert_follows(ours, plain, tensors):
    exact = results(plain, [t.double() if t.is_floating_point() else t for t in tensors])
    triples = zip(results(ours, tensors), results(plain, tensors), exact, strict=True)
    for i, triple in enumerate(triples):
        assert_accurate(f"result {i}", *triple)
