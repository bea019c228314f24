"""What a `TransformerConfig` asks for: the settings that are refused, and the FP8 recipe."""

from collections.abc import Mapping
from typing import Any

from steadfuse.ops.quant import recipes
from steadfuse.ops.quant.recipes import Recipe

# Each with the one value that the layers honour. Megatron leaves these to TransformerEngine's
# modules or to other specs, and most would otherwise be dropped without a word.
FIXED: dict[str, Any] = dict(
    # Parallelism and scheduling
    context_parallel_size=1,
    dynamic_context_parallel=False,
    gtp_weight_remat_size=1,
    expert_gtp_weight_remat_size=1,
    tp_comm_overlap=False,
    symmetric_ar_type=None,
    delay_wgrad_compute=False,
    overlap_dispatch_backward_with_experts_wgrad=False,
    cpu_offloading=False,
    fine_grained_activation_offloading=False,
    cuda_graph_impl="none",
    init_model_with_meta_device=False,
    # Architectures
    multi_latent_attention=False,
    experimental_attention_variant=None,
    attn_logit_softcapping=None,
    heterogeneous_block_specs=False,
    enable_mhc_connections=False,
    wide_residual=None,
    # Other libraries' kernels
    flash_attention_version=None,
    flash_decode=False,
    batch_invariant_mode=False,
    memory_efficient_layer_norm=False,
    fused_residual_rmsnorm=False,
    use_te_activation_func=False,
    use_transformer_engine_op_fuser=False,
    use_grouped_gemm_for_dense_mlp=False,
    use_grouped_gemm_for_shared_expert=False,
    use_kitchen=False,
    # Quantization
    fp4=None,
    quant_recipe=None,
    fp8_param=False,
    fp8_wgrad=True,
    fp8_interval=1,
    fp8_recipe_attrs=None,
    fp8_output_proj=False,
    fp8_dot_product_attention=False,
    fp8_multi_head_attention=False,
    keep_mtp_in_bf16=False,
    # Experts
    moe_latent_size=None,
    moe_mlp_glu_interleave_size=None,
    moe_shared_expert_glu_interleave_size=None,
    moe_megakernel_backend=None,
    moe_use_grouped_tensor=False,
    moe_virtual_expert_load_balance=False,
    moe_expert_rank_capacity_factor=None,
    moe_paged_stash=False,
    moe_ncclep_zero_copy=False,
    moe_ep_invariant_combine=False,
    moe_training_matches_inference=False,
    moe_dispatch_fwd_dtype="bf16",
    moe_combine_bwd_dtype="bf16",
)
FIXED_FOR_GROUPED_EXPERTS: dict[str, Any] = dict(
    activation_func_tanh_clamp_scale=None, activation_func_fp8_input_store=False
)


def _plain(value: Any) -> Any:
    """Megatron takes some settings as an enum or as its name."""
    return getattr(value, "name", value)


def _refused(config: Any, fixed: Mapping[str, Any]) -> list[str]:
    values = {name: getattr(config, name, only) for name, only in fixed.items()}
    return [f"{name}={value!r}" for name, value in values.items() if value != fixed[name]]


def _recomputed(config: Any) -> set[str]:
    if config.recompute_granularity == "selective":
        return set(config.recompute_modules)
    return {config.recompute_granularity} - {None}


def check(config: Any) -> None:
    refused = _refused(config, FIXED)
    if config.num_moe_experts and config.moe_grouped_gemm:
        refused += _refused(config, FIXED_FOR_GROUPED_EXPERTS)
    if "moe_act" in _recomputed(config):
        refused.append(f"recompute_modules={config.recompute_modules}")
    if _plain(config.attention_backend) != "auto":
        refused.append(f"attention_backend={_plain(config.attention_backend)!r}")
    if config.transformer_impl == "inference_optimized":
        refused.append(f"transformer_impl={config.transformer_impl!r}")
    if refused:
        raise ValueError(f"steadfuse's layers cannot honour {', '.join(refused)}")


def recipe_of(config: Any, given: Recipe | None) -> Recipe | None:
    """`given`, or else what the config's `fp8` settings describe."""
    if given is not None:
        recipes.require_recipe(given)
    if not config.fp8:
        return given
    if given is not None:
        raise ValueError(f"pass a recipe or set config.fp8, not both: got {config.fp8!r}, {given}")
    if beyond := sorted(_recomputed(config) - {"core_attn"}):
        raise ValueError(
            f"with config.fp8, Megatron needs TransformerEngine for {beyond} recomputation: "
            "leave fp8 unset, and pass gpt_spec a recipe"
        )
    kind = _plain(config.fp8_recipe)
    if kind == "delayed":
        return recipes.DelayedScaling(
            fp8_format=config.fp8,
            margin=config.fp8_margin,
            amax_history_len=config.fp8_amax_history_len,
            amax_compute_algo=config.fp8_amax_compute_algo,
        )
    stateless: dict[str, type[Recipe]] = dict(
        tensorwise=recipes.CurrentScaling, blockwise=recipes.BlockScaling, mxfp8=recipes.MXFP8
    )
    if kind not in stateless:
        raise ValueError(f"fp8_recipe must be one of {['delayed', *stateless]}, got {kind!r}")
    return stateless[kind](fp8_format=config.fp8)
