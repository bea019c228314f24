"""Gated experts: on rows that are sorted already, or as a whole layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from steadfuse.nn.grouped_linear import GroupedLinear
from steadfuse.ops.grouped import checks
from steadfuse.ops.grouped.ops import routed_experts, sorted_experts
from steadfuse.ops.swiglu.form import SwiGLU, check_interleave, gate_of


def _of_both_layers(name: str) -> Any:
    def assign(module: "_Experts", value: Any) -> None:
        setattr(module.fc1, name, value)
        setattr(module.fc2, name, value)

    return property(lambda module: getattr(module.fc1, name), assign)


class _Experts(torch.nn.Module):
    recipe = _of_both_layers("recipe")
    amax_reduction_group = _of_both_layers("amax_reduction_group")
    fuse_wgrad_accumulation = _of_both_layers("fuse_wgrad_accumulation")
    save_quantized_weight = _of_both_layers("save_quantized_weight")

    def __init__(
        self,
        num_groups: int,
        hidden_size: int,
        ffn_hidden_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: SwiGLU = SwiGLU(),  # noqa: B008
        **options: Any,
    ) -> None:
        super().__init__()
        checks.size("hidden_size", hidden_size)
        check_interleave(gate_of(activation).run, checks.size("ffn_hidden_size", ffn_hidden_size))
        if "return_bias" in options:
            raise TypeError("experts add their biases themselves, so they take no return_bias")
        self.activation = activation
        form = (bias, device, dtype)
        self.fc1 = GroupedLinear(num_groups, hidden_size, 2 * ffn_hidden_size, *form, **options)
        self.fc2 = GroupedLinear(num_groups, ffn_hidden_size, hidden_size, *form, **options)

    def _run(self, *args: Any) -> Tensor:
        accumulates = self.fc1.fuse_wgrad_accumulation or self.fc2.fuse_wgrad_accumulation
        return (_uncompiled_call if accumulates else _call)(self, *args)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def _call(
    module: _Experts, experts: Callable[..., Tensor], first: bool | None, x: Tensor, *args: Any
) -> Tensor:
    up, down = module.fc1.projection(first), module.fc2.projection(first)
    gate = gate_of(module.activation)
    checks.projections(up.weight, down.weight, (up.bias, down.bias), gate.run)
    return experts(x, (up, down), gate, *args)


_uncompiled_call = _disable_dynamo(_call)


class GroupedMLP(_Experts):
    """scale * fc2(activation(fc1(x))) for each group's rows. See docs/experts.md.

    Args:
        activation: Its form, and where gate and up are in `fc1`'s result.
        scale_bias: Whether the scale multiplies `fc2`'s bias too.

    The other keywords go to both `GroupedLinear` layers.
    """

    def __init__(self, *args: Any, scale_bias: bool = True, **options: Any) -> None:
        super().__init__(*args, **options)
        self.scale_bias = scale_bias

    def forward(
        self,
        input: Tensor,
        m_splits: Tensor | Sequence[int],
        scale: Tensor | None = None,
        is_first_microbatch: bool | None = None,
    ) -> Tensor:
        """`scale` has a value for each row, such as its routing weight."""
        args = (input, m_splits, scale, self.scale_bias)
        return self._run(sorted_experts, is_first_microbatch, *args)


class MoE(_Experts):
    """`sf.moe` with the parameters and the state of a `GroupedMLP`. The router is the caller's."""

    def __init__(self, *args: Any, save_quantized_weight: bool = False, **options: Any) -> None:
        super().__init__(*args, save_quantized_weight=save_quantized_weight, **options)

    def forward(
        self, input: Tensor, index: Tensor, weights: Tensor, is_first_microbatch: bool | None = None
    ) -> Tensor:
        return self._run(routed_experts, is_first_microbatch, input, index, weights)
