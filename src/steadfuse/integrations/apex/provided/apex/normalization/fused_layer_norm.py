"""`sf.layer_norm` and `sf.rms_norm` as apex's functions, autograd functions and modules.

A result has the input's dtype, or the weight's in the mixed forms. Under autocast, all but the
autograd functions give autocast's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import steadfuse as sf

Shape = Sequence[int]


def _refuse(memory_efficient: bool) -> None:
    if memory_efficient:
        raise ValueError("memory_efficient must be False: steadfuse's norms save their input")


def _normalize(
    x: Tensor,
    parameters: Sequence[Any],
    shape: Shape,
    eps: float,
    memory_efficient: bool,
    mixed: bool = False,
) -> Tensor:
    """`parameters` are a LayerNorm's two or an RMSNorm's one, and may be None."""
    _refuse(memory_efficient)
    first = -len(shape)
    if not first or x.shape[first:] != tuple(shape):
        raise ValueError(f"input must end in normalized_shape {list(shape)}, got {list(x.shape)}")
    dtype = parameters[0].dtype if mixed else x.dtype
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    norm: Callable[..., Any] = sf.layer_norm if len(parameters) == 2 else sf.rms_norm
    rows = x.flatten(first).to(torch.promote_types(x.dtype, dtype))
    y: Tensor = norm(rows, *[p if p is None else p.flatten() for p in parameters], eps).to(dtype)
    return y if first == -1 else y.view(x.shape)


def _functions(mixed: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def layer_norm(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float = 1e-6,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _normalize(input, (weight, bias), normalized_shape, eps, memory_efficient, mixed)

    def rms_norm(
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float = 1e-6,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _normalize(input, (weight,), normalized_shape, eps, memory_efficient, mixed)

    return layer_norm, rms_norm


fused_layer_norm_affine, fused_rms_norm_affine = _functions(mixed=False)
mixed_dtype_fused_layer_norm_affine, mixed_dtype_fused_rms_norm_affine = _functions(mixed=True)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(input, (None, None), normalized_shape, eps, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(input, (None,), normalized_shape, eps, memory_efficient)


class _Function:
    """Stands for an autograd function. The norms have their own derivatives."""

    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self.forward = forward  # Megatron looks for memory_efficient among its arguments.

    def apply(self, input: Tensor, *args: Any) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return self.forward(input, *args)


FusedLayerNormFunction = _Function(fused_layer_norm)
FusedLayerNormAffineFunction = _Function(fused_layer_norm_affine)
FusedLayerNormAffineMixedDtypesFunction = _Function(mixed_dtype_fused_layer_norm_affine)
FusedRMSNormFunction = _Function(fused_rms_norm)
FusedRMSNormAffineFunction = _Function(fused_rms_norm_affine)
FusedRMSNormAffineMixedDtypesFunction = _Function(mixed_dtype_fused_rms_norm_affine)


class _Norm(torch.nn.Module):
    """Comes before one of torch's norms among the bases, for its parameters."""

    normalized_shape: tuple[int, ...]
    eps: Any
    _names: tuple[str, ...]
    _mixed = False

    def __init__(
        self,
        normalized_shape: int | Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        _refuse(memory_efficient)
        if self._mixed and not elementwise_affine:
            raise ValueError(f"elementwise_affine must be True in a {type(self).__name__}")
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        parameters = [getattr(self, name) for name in self._names]
        settings = self.normalized_shape, self.eps, self.memory_efficient, self._mixed
        return _normalize(input, parameters, *settings)


class FusedLayerNorm(_Norm, torch.nn.LayerNorm):
    _names = ("weight", "bias")


class FusedRMSNorm(_Norm, torch.nn.RMSNorm):
    _names = ("weight",)


class MixedFusedLayerNorm(FusedLayerNorm):
    _mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _mixed = True
