"""Transposing and padding several tensors in one launch, as attention backends want them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.layout.planning import copy_rows
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.plan import Output, Plan, round_up
from steadfuse.runtime.registry import OPS

_SLOTS = 8  # Tensors in a launch
_TO_BHSD = {"bshd": (0, 2, 1, 3), "sbhd": (1, 2, 0, 3)}


def _outputs(alignment: int, *tensors: Any) -> list[Output]:
    def padded(x: Any) -> Output:
        if not 1 <= len(x.shape) <= 4:
            raise ValueError(f"a tensor must have 1 to 4 dimensions, got shape {list(x.shape)}")
        return Output((*x.shape[:-1], round_up(x.shape[-1], alignment)), x.dtype)

    return [Output((0,), torch.uint8) if x is None else padded(x) for x in tensors]


def _launches(plan: Plan, _: int, *tensors: Any) -> None:
    copy_rows(plan, [(out, x) for out, x in zip(plan.outputs, tensors, strict=True) if x])


def _reference(alignment: int, *tensors: Tensor | None) -> list[Any]:
    pad = torch.nn.functional.pad
    return [0 if x is None else pad(x, (0, -x.shape[-1] % alignment)) for x in tensors]


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.widths = [None if x is None else x.shape[-1] for x in args[1:]]
    pairs = zip(outputs, args[1:], strict=False)
    ctx.mark_non_differentiable(*[out for out, x in pairs if x is None or not x.requires_grad])


def _gradient(ctx: Any, *gradients: Tensor | None) -> Any:
    pairs = zip(gradients, ctx.widths, strict=False)
    return None, *[None if g is None or width is None else g[..., :width] for g, width in pairs]


_copy = OPS.planned(
    "_copy_rows(int alignment, Tensor x0, "
    + ", ".join(f"Tensor? x{i}=None" for i in range(1, _SLOTS))
    + f") -> ({', '.join(['Tensor'] * _SLOTS)})",
    outputs=_outputs,
    launches=_launches,
    reference=_reference,
    keyed=["alignment"],
    gradient=Gradient(_save, _gradient),
)


def _check(tensors: Any, alignment: Any) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors must be a list or a tuple, got {type(tensors).__name__}")
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"alignment must be a positive integer, got {alignment!r}")
    for i, x in enumerate(tensors):
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(f"tensors[{i}] must be a tensor or None, got {type(x).__name__}")
        if x is not None and (x.dim() == 0 or x.is_complex()):
            raise ValueError(
                f"tensors[{i}] must be rows of real values, got {x.dtype} {list(x.shape)}"
            )


def _copied(tensors: Sequence[Any], chosen: list[int], alignment: int) -> list[Any]:
    def plain(x: Tensor) -> Tensor:
        x = x.flatten(0, -4) if x.dim() > 4 else x
        # As bytes, since not every GPU has every FP8 type.
        return x.view(torch.uint8) if x.dtype.itemsize == 1 and not x.requires_grad else x

    results = list(tensors)
    for start in range(0, len(chosen), _SLOTS):
        batch = chosen[start : start + _SLOTS]
        copies = _copy(alignment, *[plain(tensors[i]) for i in batch])
        for i, copy in zip(batch, copies[: len(batch)], strict=True):
            x = tensors[i]
            copy = copy if copy.dtype == x.dtype else copy.view(x.dtype)
            results[i] = copy.unflatten(0, x.shape[:-3]) if x.dim() > 4 else copy
    return results


def transpose_to_bhsd(
    tensors: Sequence[Tensor | None], layout: str, alignment: int = 1
) -> list[Any]:
    """Contiguous [batch, heads, tokens, features] copies, in one launch for every eight.

    Args:
        tensors: Of any real dtypes and strides. None passes through.
        layout: Theirs: "bshd" or "sbhd".
        alignment: The features are padded with zeros to a multiple of this.
    """
    _check(tensors, alignment)
    if layout not in _TO_BHSD:
        raise ValueError(f"layout must be 'bshd' or 'sbhd', got {layout!r}")
    for i, x in enumerate(tensors):
        if x is not None and x.dim() != 4:
            raise ValueError(f"tensors[{i}] must have 4 dimensions, got shape {list(x.shape)}")
    views = [None if x is None else x.permute(_TO_BHSD[layout]) for x in tensors]
    return _copied(views, [i for i, x in enumerate(views) if x is not None], alignment)


def pad_last_dim(tensors: Sequence[Tensor | None], alignment: int) -> list[Any]:
    """Pads each last dimension with zeros to a multiple of `alignment`, in one launch for every
    eight. A tensor that needs no padding is returned itself, as is None."""
    _check(tensors, alignment)
    short = [i for i, x in enumerate(tensors) if x is not None and x.shape[-1] % alignment != 0]
    return _copied(tensors, short, alignment)
