"""Gradients of views into one packed tensor, written packed so that joining them costs nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.runtime.autograd import is_recorded
from steadfuse.runtime.plan import contiguous_strides

_View = tuple[Sequence[int], Sequence[int], int]  # Shape, strides and offset
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


@functools.lru_cache(256)
def _fills(views: tuple[_View, ...]) -> bool:
    """Whether the views, taken together, are each element of one range exactly once.

    They are if they share their outer dimensions, and within those are dense blocks end to end.
    """
    blocks, outers = [], set()
    for shape, strides, offset in views:
        dims = sorted((stride, n) for n, stride in zip(shape, strides, strict=True) if n != 1)
        block = 1
        while dims and dims[0][0] == block:
            block *= dims.pop(0)[1]
        blocks.append((offset, block))
        outers.add(tuple(dims))
    end = 0
    for offset, block in sorted(blocks):
        if offset != end or not block:
            return False
        end += block
    for stride, n in next(iter(outers)):
        if stride != end:
            return False
        end *= n
    return len(outers) == 1


def _empty_like_views(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    if not all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in tensors):
        return None
    first = min(int(x.storage_offset()) for x in tensors)
    views = tuple((x.shape, x.stride(), int(x.storage_offset()) - first) for x in tensors)
    if not _fills(views):
        return None
    buffer = tensors[0].new_empty(sum(x.numel() for x in tensors))
    return [buffer.as_strided(*view) for view in views]


def empty_like_packed(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor] | None:
    """Room for their gradients, packed as all three are or as k and v are. None if they are not."""
    if not _share_memory(k, v):
        return None
    if _share_memory(q, k) and (gradients := _empty_like_views((q, k, v))):
        return gradients
    gradients = _empty_like_views((k, v))
    return gradients and [q.new_empty(q.shape), *gradients]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor | None:
    """The concatenation as a view, if the parts already lie so in memory."""
    first = parts[0]
    shape = list(first.shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    strides = contiguous_strides(shape)
    offset = first.storage_offset()
    for part in parts:
        dims = zip(part.shape, part.stride(), strides, strict=True)
        alike = all(n == 1 or stride == wanted for n, stride, wanted in dims)
        if not (alike and part.storage_offset() == offset and _share_memory(part, first)):
            return None
        offset += part.shape[dim] * strides[dim]
    return first.as_strided(shape, strides)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Any, dim: int) -> Any:
        ctx.dim = dim
        return x.split(sizes, dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # A second derivative needs the graph of a real concatenation.
        viewable = not (is_recorded() or torch.is_grad_enabled())
        joined = _joined(gradients, ctx.dim) if viewable else None
        return torch.cat(gradients, ctx.dim) if joined is None else joined, None, None


def split_packed(x: Tensor, sizes: int | Sequence[int], dim: int = -1) -> tuple[Tensor, ...]:
    """`x.split(sizes, dim)`, for a projection that makes q, k and v together.

    `attention`'s kernels write the gradients of such views packed. Here the backward pass takes
    them as they lie, where that of `split` or `unbind` copies them.
    """
    if is_recorded():
        return x.split(sizes, dim)  # type: ignore[no-any-return]
    return _Split.apply(x, sizes, dim)  # type: ignore[no-any-return]
