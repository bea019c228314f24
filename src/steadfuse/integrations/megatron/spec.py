"""The spec of a GPT's layers: Megatron's local one, with steadfuse's modules in it."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_mlp_module_spec_for_backend,
)
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from steadfuse.integrations.megatron import settings
from steadfuse.integrations.megatron.attention import CoreAttention
from steadfuse.integrations.megatron.experts import GroupedExperts
from steadfuse.integrations.megatron.linear import ColumnParallelLinear, RowParallelLinear
from steadfuse.integrations.megatron.norms import build_norm
from steadfuse.ops.quant.recipes import Recipe


class _Provider(LocalSpecProvider):
    """Without a recipe, Megatron's own linear layers stay: they overlap their collectives."""

    def __init__(self, recipe: Recipe | None) -> None:
        super().__init__()
        self.recipe = recipe

    def column_parallel_linear(self) -> Any:
        if self.recipe is None:
            return super().column_parallel_linear()
        return partial(ColumnParallelLinear, recipe=self.recipe)

    def row_parallel_linear(self) -> Any:
        if self.recipe is None:
            return super().row_parallel_linear()
        return partial(RowParallelLinear, recipe=self.recipe)

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        if moe_use_grouped_gemm:
            return partial(GroupedExperts, recipe=self.recipe)
        layers = MLPSubmodules(
            linear_fc1=self.column_parallel_linear(), linear_fc2=self.row_parallel_linear()
        )
        return partial(SequentialMLP, submodules=layers)


def _layer(local: Any, config: Any, provider: _Provider) -> Any:
    parts = local.submodules
    attention = replace(
        parts.self_attention.submodules,
        linear_qkv=provider.column_parallel_linear(),
        core_attention=CoreAttention,
        linear_proj=provider.row_parallel_linear(),
    )
    if config.qk_layernorm and not config.qk_l2_norm:
        attention = replace(attention, q_layernorm=build_norm, k_layernorm=build_norm)
    experts = config.num_moe_experts if parts.mlp.func is MoELayer else None
    parts = replace(
        parts,
        input_layernorm=build_norm,
        self_attention=replace(parts.self_attention, submodules=attention),
        pre_mlp_layernorm=build_norm,
        mlp=get_mlp_module_spec_for_backend(provider, experts, config.moe_grouped_gemm),
    )
    return replace(local, submodules=parts)


def gpt_spec(
    config: Any,
    *,
    recipe: Recipe | None = None,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> Any:
    """A `GPTModel`'s `transformer_layer_spec`, for this pipeline stage. See docs/megatron.md.

    Args:
        config: The model's `TransformerConfig`. A setting that cannot be honoured is a ValueError.
        recipe: From `sf.quant`, in place of the config's `fp8` settings.
        vp_stage, pp_rank: As for Megatron's `get_gpt_decoder_block_spec`.
    """
    settings.check(config)
    recipe = settings.recipe_of(config, recipe)
    stage = dict(vp_stage=vp_stage, pp_rank=pp_rank)
    block = get_gpt_decoder_block_spec(config, False, qk_l2_norm=config.qk_l2_norm, **stage)
    layers = []
    for i, local in enumerate(block.layer_specs, get_transformer_layer_offset(config, **stage)):
        provider = _Provider(None if is_first_last_bf16_layer(config, i) else recipe)
        layers.append(_layer(local, config, provider))
    return replace(block, layer_specs=layers, layer_norm=build_norm)
