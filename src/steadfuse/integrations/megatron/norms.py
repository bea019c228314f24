"""The norms, under Megatron's constructor."""

from typing import Any

import torch
from torch import Tensor

from steadfuse import nn
from steadfuse.integrations.megatron.placement import placement


def _as_weight(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.to(module.weight.dtype)


def build_norm(config: Any, hidden_size: int, eps: float = 1e-5) -> torch.nn.Module:
    kinds = {"LayerNorm": nn.LayerNorm, "RMSNorm": nn.RMSNorm}
    if config.normalization not in kinds:
        raise ValueError(f"normalization must be in {list(kinds)}, got {config.normalization!r}")
    norm: Any = kinds[config.normalization](
        hidden_size,
        eps,
        zero_centered_gamma=config.layernorm_zero_centered_gamma,
        sequence_parallel=config.sequence_parallel,
        **placement(config),
    )
    if config.normalization == "RMSNorm":
        norm.weight.is_rmsnorm_weight = True  # Megatron's optimizer can treat those apart.
    if config.fp32_residual_connection:  # The input is then wider than the next layer.
        norm.register_forward_hook(_as_weight)
    return norm  # type: ignore[no-any-return]
