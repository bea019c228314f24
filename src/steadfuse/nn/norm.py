"""PyTorch's norm modules, with TransformerEngine's keywords."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.nn.quantizing import one_dtype
from steadfuse.ops.norm.ops import normalise
from steadfuse.ops.quant.recipes import Recipe
from steadfuse.ops.softmax.checks import check_rows


class _Norm(torch.nn.Module):
    """What the two share."""

    normalized_shape: tuple[int, ...]
    eps: Any
    zero_centered_gamma = False

    def _configure(self, zero_centered_gamma: bool, sequence_parallel: bool) -> None:
        self.zero_centered_gamma = zero_centered_gamma
        self.reset_parameters()
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = sequence_parallel

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            torch.nn.init.constant_(parameter, name == "weight" and not self.zero_centered_gamma)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, recipe: Recipe | None = None
    ) -> Any:
        """`residual` and `recipe` are as for `sf.rms_norm`."""
        check_rows("input", input)
        shape, rank = input.shape, len(self.normalized_shape)
        if shape[-rank:] != self.normalized_shape:
            ending = ", ".join(map(str, self.normalized_shape))
            raise ValueError(f"input must be [..., {ending}], got shape {list(shape)}")
        centred = isinstance(self, torch.nn.LayerNorm)
        tensors: list[Any] = [input, residual, self.weight, self.bias if centred else None]
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        form = (eps, self.zero_centered_gamma, centred, recipe)
        if rank > 1 and recipe is not None:
            raise ValueError(f"recipe needs a norm over one dimension, got {rank}")
        if rank > 1:
            tensors = [t if t is None else t.flatten(-rank) for t in tensors]
        x, residual, weight, bias = tensors
        result = normalise(x, residual, weight, bias, *form)
        if rank == 1:
            return result
        return result.view(shape) if residual is None else tuple(t.view(shape) for t in result)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.pop(prefix + "_extra_state", None)  # TransformerEngine's, which is empty
        super()._load_from_state_dict(state, prefix, *args)


class RMSNorm(_Norm, torch.nn.RMSNorm):
    """`sf.rms_norm` over the last dimensions. See docs/layers.md.

    Args:
        zero_centered_gamma: The weight starts at 0, and 1 is added to it.
        sequence_parallel: Becomes an attribute of each parameter, which Megatron reads.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, device, one_dtype(dtype, params_dtype))
        self._configure(zero_centered_gamma, sequence_parallel)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """`sf.layer_norm` over the last dimensions. The keywords are those of `RMSNorm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(
            shape, eps, elementwise_affine, bias, device, one_dtype(dtype, params_dtype)
        )
        self._configure(zero_centered_gamma, sequence_parallel)
