"""What surrounds attention in `MultiheadAttention`, under TransformerEngine's parameter names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from steadfuse.ops.norm.ops import normalise
from steadfuse.ops.rope.ops import rope
from steadfuse.ops.rope.reference import positions


class Norm(NamedTuple):
    kind: str  # "LayerNorm" or "RMSNorm"
    eps: float
    zero_centered_gamma: bool


class Projection(torch.nn.Module):
    """One matrix product, perhaps after a norm. Each of `parts` has its own weight and bias, whose
    names start with its key."""

    def __init__(
        self,
        features: int,
        parts: dict[str, int],
        bias: bool,
        init: Callable[[Tensor], Any],
        norm: Norm | None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.parts, self.has_bias, self.init, self.norm = tuple(parts), bias, init, norm
        shapes: dict[str, tuple[int, ...]] = {}
        if norm is not None:
            shapes["layer_norm_weight"] = (features,)
            if norm.kind == "LayerNorm":
                shapes["layer_norm_bias"] = (features,)
        shapes |= {f"{part}weight": (size, features) for part, size in parts.items()}
        shapes |= {f"{part}bias": (size,) for part, size in parts.items() if bias}
        for name, shape in shapes.items():
            self.register_parameter(name, Parameter(torch.empty(shape, **factory)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name == "layer_norm_weight" and self.norm is not None:
                parameter.fill_(not self.norm.zero_centered_gamma)
            elif name.endswith("weight"):
                self.init(parameter)
            else:
                parameter.zero_()

    def _joined(self, name: str) -> Any:
        tensors = [getattr(self, part + name) for part in self.parts]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def forward(self, x: Tensor, add_bias: bool = True) -> tuple[Tensor, Tensor, Tensor | None]:
        """The product, the input after the norm, and the bias."""
        if self.norm is not None:
            weight, shift = (getattr(self, f"layer_norm_{n}", None) for n in ("weight", "bias"))
            kind, eps, zero_centered_gamma = self.norm
            form = (eps, zero_centered_gamma, kind == "LayerNorm", None)
            x = normalise(x, None, weight, shift, *form)
        bias = self._joined("bias") if self.has_bias else None
        return functional.linear(x, self._joined("weight"), bias if add_bias else None), x, bias


def rotate(
    x: Tensor, angles: Tensor, layout: str, starts: Tensor | None, interleaved: bool
) -> Tensor:
    """Rotary embedding. `angles` is [positions, 1, 1, n], and turns x's first n features."""
    n = angles.shape[-1]
    if angles.dim() != 4 or angles.shape[1:3] != (1, 1) or n > x.shape[-1] or n % 2 != 0:
        raise ValueError(
            f"rotary_pos_emb must be [positions, 1, 1, an even number up to {x.shape[-1]}], "
            f"got shape {list(angles.shape)}"
        )
    angles = angles[:, 0, 0].float()
    if layout == "thd":
        if starts is None:
            raise ValueError("the layout 'thd' needs cu_seqlens_q")
        # Padding within a sequence's slot may reach past the table.
        angles = angles[positions(starts, x.shape[0]).clamp(0, angles.shape[0] - 1)]
    elif (tokens := x.shape[layout.index("s")]) > angles.shape[0]:
        raise ValueError(f"rotary_pos_emb has {angles.shape[0]} positions, for {tokens} tokens")
    else:
        angles = angles[:tokens]
    return rope(
        x, angles.cos(), angles.sin(), layout=layout, interleaved=interleaved, per_feature=True
    )
