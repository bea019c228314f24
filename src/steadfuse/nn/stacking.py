"""A parameter for each group, seen as one tensor without a copy while they lie side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.runtime.autograd import is_recorded


def lie_side_by_side(parts: Sequence[Tensor]) -> bool:
    first = parts[0]
    if first.is_meta or any(type(part) not in (Tensor, torch.nn.Parameter) for part in parts):
        return False
    start, size, storage = first.data_ptr(), first.nbytes, first.untyped_storage()
    return start + len(parts) * size <= storage.data_ptr() + storage.nbytes() and all(
        (part.data_ptr(), part.shape, part.dtype) == (start + i * size, first.shape, first.dtype)
        and part.is_contiguous()
        for i, part in enumerate(parts)
    )


def lay_side_by_side(parts: Sequence[Tensor]) -> None:
    whole = torch.stack([part.detach() for part in parts])
    for part, view in zip(parts, whole, strict=True):
        part.data = view


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parts)  # So that autograd notices a change to any of them
        first = parts[0]
        whole = first.as_strided((len(parts), *first.shape), (first.numel(), *first.stride()))
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        count = len(ctx.saved_tensors)
        return (None,) * count if gradient is None else gradient.unbind()


def stacked(parts: Sequence[Tensor]) -> Tensor:
    if not is_recorded() and lie_side_by_side(parts):
        return _Stacked.apply(*parts)  # type: ignore[no-any-return]
    return torch.stack(list(parts))
