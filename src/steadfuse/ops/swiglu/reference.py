"""The gated activation in plain PyTorch, in fp32."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.swiglu.form import Gate


def _pairs(z: Tensor, gate: Gate) -> tuple[Tensor, ...]:
    """Views of gate and of up, each [..., runs, run]."""
    features = z.shape[-1] // 2
    runs = (features // gate.run, 2, gate.run) if gate.run else (1, 2, features)
    return torch.unflatten(z, -1, runs).unbind(-2)


def _factors(z: Tensor, gate: Gate) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The activation's three factors, and where gate and up are past the limit."""
    a, b = (x.flatten(-2) for x in _pairs(z.float(), gate))
    limit = gate.limit if gate.clamped else torch.inf
    held = torch.stack([a > limit, b.abs() > limit])
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return a, (gate.alpha * a).sigmoid(), b + gate.offset, held


def activation(z: Tensor, gate: Gate) -> Tensor:
    a, sigmoid, b, _ = _factors(z, gate)
    return a * sigmoid * b


def gradient(dh: Tensor, z: Tensor, gate: Gate) -> Tensor:
    """In z's dtype."""
    a, sigmoid, b, held = _factors(z, gate)
    swish = a * sigmoid
    slopes = torch.stack([b * (sigmoid + gate.alpha * swish * (1 - sigmoid)), swish])
    dz = torch.empty_like(z, memory_format=torch.contiguous_format)
    for target, values in zip(_pairs(dz, gate), (slopes * dh).masked_fill(held, 0), strict=True):
        target.copy_(values.reshape(target.shape))
    return dz


def joined(gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate.float(), up.float()], -1)  # Autocast refuses the other 16-bit float.


def forward(z: Tensor, up: Tensor | None, *gate: Any) -> Tensor:
    return activation(z if up is None else joined(z, up), Gate(*gate))


def backward(dh: Tensor, z: Tensor, up: Tensor | None, need_h: bool, *gate: Any) -> tuple[Any, ...]:
    h = forward(z, up, *gate) if need_h else 0
    if up is None:
        return gradient(dh, z, Gate(*gate)), 0, h
    return *gradient(dh, joined(z, up), Gate(*gate)).tensor_split(2, -1), h
