"""Rotary embeddings in plain PyTorch, in fp32."""

import torch
from torch import Tensor


def positions(starts: Tensor, tokens: int) -> Tensor:
    token = torch.arange(tokens, device=starts.device)
    sequence = (torch.searchsorted(starts.long().contiguous(), token, right=True) - 1).clamp(min=0)
    return (token - starts[sequence]).where(sequence < starts.shape[0] - 1, 0)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: Tensor | None,
    batch: int,
    sequence: int,
    interleaved: bool,
    per_feature: bool,
    backward: bool,
) -> Tensor:
    n = cos.shape[-1] // (1 + per_feature)
    order = (batch, sequence, 3 - batch - sequence)
    wide = (x if x.dim() == 4 else x[None]).float().movedim(order, (0, 1, 2))
    tables = torch.stack([cos.float(), sin.float()])
    tables = tables if cos.dim() == 3 else tables[:, None]
    if starts is not None:
        at = positions(starts, len(x))
        tables = torch.cat([tables, tables.new_full((2, 1, 1, cos.shape[-1]), torch.nan)], 2)
        tables = tables[:, :, at.where((at >= 0) & (at < cos.shape[-2]), -1)]
    c, s = tables[:, :, : wide.shape[1], None]
    first, second = (
        (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    )
    a, b, out = wide[..., first], wide[..., second], wide.clone()
    (cos_a, cos_b), (sin_a, sin_b) = (
        (t[..., first], t[..., second]) if per_feature else (t, t) for t in (c, s)
    )
    if backward:
        sin_a, sin_b = -sin_b, -sin_a
    out[..., first], out[..., second] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    return out.movedim((0, 1, 2), order).reshape(x.shape)
