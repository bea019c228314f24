"""Grouped products in plain PyTorch, with sums in fp32."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.grouped.problem import Outer, Product, gated_arguments
from steadfuse.ops.quant.reference import counts_of, dequantize, padded
from steadfuse.ops.swiglu.reference import activation, gradient


def _values(
    x: Tensor, scales: Any, kind: int, splits: Tensor, rows: int, columnwise: bool
) -> Tensor:
    if scales is not None:
        return dequantize(x, scales, splits, rows, kind, columnwise, False, torch.float32)
    return x.float()


def _members(x: Tensor, splits: Tensor) -> tuple[Tensor, ...]:
    counts = counts_of(splits, len(x))
    return torch.split(x[: sum(counts)], counts)


def _zero_rest(x: Tensor, splits: Tensor) -> Tensor:
    x[sum(counts_of(splits, len(x))) :] = 0
    return x


def _weights(p: Product) -> Tensor:
    if p.weight_scales is None:
        return p.weight.float()  # type: ignore[no-any-return]
    members, rows = len(p.splits), p.k if p.columnwise else p.n
    equal = torch.full_like(p.splits, rows)
    flat = _values(p.weight, p.weight_scales, p.weight_kind, equal, members * rows, p.columnwise)
    stack = flat.view(members, rows, flat.shape[1])
    return stack.mT if p.columnwise else stack[..., : p.k]


def _scale(p: Product) -> Any:
    return 1 if p.row_scale is None else p.row_scale.float()[:, None]


def _product(p: Product, bias_scale: Any = 1) -> Tensor:
    x = _values(p.x, p.x_scales, p.x_kind, p.splits, p.rows(), False)[:, : p.k]
    parts = _members(x, p.splits)
    with torch.autocast(x.device.type, enabled=False):
        y = torch.cat([a @ w.T for a, w in zip(parts, _weights(p), strict=True)])
    y = padded(y, len(x), p.n)
    if p.bias is not None:
        rows = [b.expand(len(a), -1) for a, b in zip(parts, p.bias.float(), strict=True)]
        y += padded(torch.cat(rows), *y.shape) * bias_scale
    return _zero_rest(y, p.splits)


def product(*args: Any) -> Tensor:
    p = Product(*args[:-1])
    return _product(p, _scale(p))


def gated(*args: Any) -> tuple[Any, ...]:
    p, gate, (keep_z,) = gated_arguments(args)
    z = _product(p).to(p.dtype)
    h = (activation(z, gate) * _scale(p)).to(p.dtype)
    return h, z if keep_z else 0


def gate_gradient(*args: Any) -> tuple[Any, ...]:
    p, gate, (z, need_h, need_scale) = gated_arguments(args)
    dh, h = _product(p), activation(z, gate)
    dz = gradient(dh * _scale(p), z, gate)
    return (
        dz,
        h * _scale(p) if need_h else 0,
        _zero_rest((dh * h).sum(1), p.splits) if need_scale else 0,
    )


def outer(*args: Any) -> Tensor:
    p = Outer(*args[:-2])
    a, b = (_members(_values(*x, p.splits, p.rows, True), p.splits) for x in (p[:3], p[3:6]))
    with torch.autocast(p.a.device.type, enabled=False):
        return torch.stack([left.T @ right for left, right in zip(a, b, strict=True)])


def outer_into(*args: Any) -> None:
    out, add = args[-2:]
    (out.add_ if add else out.copy_)(outer(*args))
