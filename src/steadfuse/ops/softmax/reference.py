"""Softmax in plain PyTorch: the specification, and what runs off the GPU.

Results are in fp32, or in fp64 for fp64 inputs. The caller rounds them.
"""

import torch
from torch import Tensor

from steadfuse.ops.softmax.triangle import first_row_sees


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def hide_triangle(x: Tensor, triangle: int, fill: float) -> Tensor:
    if not triangle:
        return x
    n_queries, n_keys = x.shape[-2:]
    queries, keys = (torch.arange(n, device=x.device) for n in (n_queries, n_keys))
    hidden = keys >= queries[:, None] + first_row_sees(triangle, n_queries, n_keys)
    return x.masked_fill(hidden, fill)


def _scores(x: Tensor, scale: float, triangle: int, mask: Tensor | None) -> Tensor:
    z = hide_triangle(_widen(x) * scale, triangle, -torch.inf)
    return z if mask is None else z.masked_fill(mask.bool(), -torch.inf)


def _softmax_or_zeros(z: Tensor) -> Tensor:
    nothing_visible = z.isneginf().all(-1, keepdim=True)
    return z.masked_fill(nothing_visible, 0).softmax(-1).masked_fill(nothing_visible, 0)


def forward(x: Tensor, scale: float, triangle: int, mask: Tensor | None) -> Tensor:
    return _softmax_or_zeros(_scores(x, scale, triangle, mask))


def sink_forward(
    x: Tensor, scale: float, triangle: int, mask: Tensor | None, sink: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities, and the sink's: it is one more column, never scaled or hidden."""
    z = _scores(x, scale, triangle, mask)
    column = sink.to(z.dtype)[:, None, None].expand(*z.shape[:-1], 1)
    y = _softmax_or_zeros(torch.cat([z, column], -1))
    return y[..., :-1], y[..., -1]


def _backward(dy: Tensor, y: Tensor, scale: float, triangle: int) -> tuple[Tensor, Tensor]:
    dy, y = hide_triangle(_widen(dy), triangle, 0), hide_triangle(_widen(y), triangle, 0)
    dot = (dy * y).sum(-1)
    return (dy - dot[..., None]) * y * scale, dot


def backward(dy: Tensor, y: Tensor, scale: float, triangle: int) -> Tensor:
    return _backward(dy, y, scale, triangle)[0]


def sink_backward(
    dy: Tensor, y: Tensor, scale: float, triangle: int, sink_prob: Tensor
) -> tuple[Tensor, Tensor]:
    dx, dot = _backward(dy, y, scale, triangle)
    return dx, -(sink_prob * dot).sum((0, 2))


def second_derivative(
    ddx: Tensor,
    ddsink: Tensor | None,
    dy: Tensor,
    y: Tensor,
    scale: float,
    triangle: int,
    sink_prob: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `backward` or `sink_backward` for dy and y, given those of its results."""
    ddx, dy, y = (hide_triangle(_widen(t), triangle, 0) for t in (ddx, dy, y))
    ddx = ddx * scale
    dot = (dy * y).sum(-1, keepdim=True)
    ddot = -(ddx * y).sum(-1, keepdim=True)
    grad_y = ddx * (dy - dot)
    if sink_prob is not None and ddsink is not None:
        # sink_prob has its saved value, and the derivative of 1 - sum(y).
        total = y.sum(-1, keepdim=True)
        ddsink = ddsink[:, None, None]
        ddot = ddot - ddsink * (sink_prob[..., None] - (total - total.detach()))
        grad_y = grad_y + ddsink * dot
    return (ddx + ddot) * y, hide_triangle(grad_y + ddot * dy, triangle, 0)
