"""`gpt_spec` against Megatron's local spec."""

import itertools

import pytest
import torch
from mcore_models import BIASED, EXPERTS, LLAMA, QWEN, SMOOTH
from support import DEVICE
from torch.testing import assert_close

import steadfuse as sf
from steadfuse.ops.quant.recipes import NAMED

pytestmark = pytest.mark.uninterpreted

EXACT = 1e-4  # In fp32
FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
CLAMPED = dict(activation_func_clamp_value=0.5, glu_linear_offset=1.0)
MODELS = {
    "GPT-2": dict(layernorm_zero_centered_gamma=True, apply_query_key_layer_scaling=True),
    "Llama": LLAMA | dict(qk_l2_norm=True, softmax_scale=0.7, deterministic_mode=True),
    "windows": dict(window_size=(5, 0), window_attn_skip_freq=2, softmax_type="off-by-one"),
    "shared experts": QWEN | dict(moe_layer_freq=[0, 1], moe_shared_expert_intermediate_size=16),
    "GELU experts": EXPERTS | dict(moe_token_dispatcher_type="allgather"),
    "GeGLU experts": EXPERTS | CLAMPED | dict(gated_linear_unit=True),
    "scaled inputs": QWEN
    | dict(moe_apply_probs_on_input=True, moe_router_topk=1, moe_router_pre_softmax=True),
    "fp64 router": QWEN | dict(moe_router_dtype="fp64"),
}


def recipes(model):
    return [module.recipe for module in model.modules() if hasattr(module, "scaling")]


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(gpt, name):
    ours, local = gpt.pair(**MODELS[name])
    gpt.assert_near(gpt.results(ours), gpt.results(local), EXACT)


@pytest.mark.parametrize(
    "settings",
    [FULL, dict(recompute_granularity="selective", recompute_modules=["core_attn", "moe"])],
    ids=["full", "selective"],
)
def test_recomputation(gpt, settings):
    ours, local = gpt.pair(None, settings, **QWEN)
    gpt.assert_near(gpt.results(ours), gpt.results(local), EXACT)


def test_gpt_oss(gpt):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    ours, local = gpt.pair(
        **BIASED | CLAMPED | dict(activation_func=quick_gelu, window_size=(7, 0))
    )
    assert ours.decoder.layers[0].mlp.experts.activation.alpha == 1.702
    assert isinstance(ours.decoder.final_layernorm, sf.nn.RMSNorm)
    gpt.assert_near(gpt.results(ours), gpt.results(local), EXACT)


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_mask_or_a_bias_is_applied(gpt, as_bias):
    ours, local = gpt.pair()
    at = torch.arange(gpt.TOKENS, device=DEVICE)
    mask = ((at[:, None] < at) | (at[:, None] // 10 != at // 10))[None, None]
    bias = dict(attention_bias=-100.0 * mask)
    got = gpt.results(ours, extra_block_kwargs=bias) if as_bias else gpt.results(ours, mask)
    gpt.assert_near(got, gpt.results(local, mask), EXACT)


@pytest.mark.parametrize("starts", [[0, 9, 11, 20], [0, 12, 14, 24]], ids=["tight", "padded"])
def test_packed_sequences_are_each_run_alone(gpt, starts):
    from megatron.core.packed_seq_params import PackedSeqParams

    ours, local = gpt.pair(**LLAMA, softmax_type="learnable", window_size=(5, 0))
    sums, tokens = [0, 9, 11, 20], gpt.batch()[:1, : starts[-1]]
    real, padded = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (sums, starts))
    paddings = [None if starts == sums else padded] * 2
    packed = gpt.losses(
        ours, tokens, packed_seq_params=PackedSeqParams("thd", real, real, *paddings, 12, 12)
    )
    lengths = [end - start for start, end in itertools.pairwise(sums)]
    spans = [slice(start, start + n) for start, n in zip(starts, lengths, strict=False)]
    got = torch.cat([packed[:, span] for span in spans], 1)
    expected = torch.cat([gpt.losses(local, tokens[:, span]) for span in spans], 1)
    (got.mean() + expected.mean()).backward()
    assert_close(got, expected, rtol=EXACT, atol=EXACT)
    gpt.assert_near(gpt.gradients(ours), gpt.gradients(local), EXACT)


def test_dropout_applies_only_in_training(gpt):
    ours, local = gpt.pair(attention_dropout=0.5)
    expected = gpt.losses(local.eval(), gpt.batch())
    first, second = (gpt.losses(ours, gpt.batch()) for _ in range(2))
    assert not torch.allclose(first, second, atol=0.01)
    assert_close(gpt.losses(ours.eval(), gpt.batch()), expected, rtol=EXACT, atol=EXACT)


def test_qk_clip_bounds_the_logits(gpt):
    model = gpt.build(True, **LLAMA, qk_clip=True, qk_clip_threshold=0.1)
    attention = model.decoder.layers[0].self_attention
    gpt.losses(model, gpt.batch())
    assert attention.core_attention.current_max_attn_logits.min() > 0.1
    attention.clip_qk()
    gpt.losses(model, gpt.batch())
    assert attention.core_attention.current_max_attn_logits.max().item() == pytest.approx(0.1, 1e-3)


@pytest.mark.parametrize(
    ("recipe", "wide"), [(None, False), (None, True), *[(name, False) for name in NAMED]]
)
def test_main_grads_in_low_precision(gpt, recipe, wide):
    settings = dict(bf16=True, gradient_accumulation_fusion=True, fp32_residual_connection=wide)
    ours, local = gpt.pair(NAMED.get(recipe), settings, **BIASED | SMOOTH, moe_layer_freq=[0, 1])
    assert recipes(ours) == [NAMED.get(recipe)] * (8 if recipe else 2)
    losses = [gpt.Trainer(model).accumulate(0) for model in (ours, local)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    gpt.assert_near(gpt.gradients(ours), gpt.gradients(local), 0.4 if recipe else 0.06)


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        (dict(fp8="hybrid", fp8_recipe="tensorwise"), sf.quant.CurrentScaling()),
        (dict(fp8="hybrid", fp8_recipe="blockwise"), sf.quant.BlockScaling(fp8_format="hybrid")),
        (dict(fp8="e4m3", fp8_recipe="mxfp8"), sf.quant.MXFP8()),
        (
            dict(fp8="hybrid", fp8_margin=1, fp8_amax_history_len=3, fp8_amax_compute_algo="max"),
            sf.quant.DelayedScaling(margin=1, amax_history_len=3),
        ),
    ],
)
def test_the_configs_fp8_settings_are_a_recipe(gpt, settings, recipe):
    configured, given = gpt.build(True, bf16=True, **settings), gpt.build(True, recipe, bf16=True)
    given.load_state_dict(configured.state_dict())
    assert recipes(configured) == [recipe] * 8
    gpt.assert_near(gpt.results(configured), gpt.results(given), 0.01)


def test_a_recipe_survives_recomputation_and_reaches_separate_experts(gpt):
    recipe, settings = sf.quant.CurrentScaling(), QWEN | dict(moe_grouped_gemm=False)
    kept, recomputed = (
        gpt.build(True, recipe, **settings),
        gpt.build(True, recipe, **settings, **FULL),
    )
    recomputed.load_state_dict(kept.state_dict())
    assert recipes(kept) == [recipe] * 2 * (2 + 4 * 2)
    gpt.assert_near(gpt.results(recomputed), gpt.results(kept), EXACT)


def test_the_first_and_last_layers_can_stay_in_bf16(gpt):
    settings = dict(fp8="e4m3", fp8_recipe="tensorwise", first_last_layers_bf16=True)
    model = gpt.build(True, num_layers=4, num_layers_at_end_in_bf16=2, **settings)
    assert [len(recipes(layer)) for layer in model.decoder.layers] == [0, 4, 0, 0]


def test_experts_start_as_megatrons_do(gpt):
    settings = dict(init_method=torch.nn.init.ones_, output_layer_init_method=torch.nn.init.eye_)
    experts = gpt.build(True, **QWEN, **settings).decoder.layers[0].mlp.experts
    assert (experts.linear_fc1.weight == 1).all()
    assert (experts.linear_fc2.weight == torch.eye(32, 16, device=DEVICE)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(context_parallel_size=2, tp_comm_overlap=True), "size=2, tp_comm_overlap=True"),
        (dict(attn_logit_softcapping=30.0), "attn_logit_softcapping=30.0"),
        (dict(attention_backend="flash"), "attention_backend='flash'"),
        (dict(transformer_impl="inference_optimized"), "transformer_impl="),
        (dict(recompute_granularity="selective", recompute_modules=["moe_act"]), "moe_act"),
        (EXPERTS | dict(activation_func_fp8_input_store=True), "fp8_input_store=True"),
        (dict(fp8="hybrid", fp8_dot_product_attention=True), "fp8_dot_product_attention=True"),
        (dict(fp8="hybrid", fp8_recipe="custom"), "fp8_recipe must be one of"),
        (dict(fp8="hybrid", **FULL), "pass gpt_spec a recipe"),
    ],
)
def test_what_cannot_be_honoured_is_refused(megatron, settings, message):
    config = megatron.config_of()
    vars(config).update(settings)
    with pytest.raises(ValueError, match=message):
        megatron.gpt_spec(config)


def test_a_recipe_and_fp8_together_are_refused(megatron):
    with pytest.raises(ValueError, match="not both"):
        megatron.gpt_spec(megatron.config_of(fp8="hybrid"), recipe=sf.quant.MXFP8())


def test_accumulation_under_megatron_fsdp_is_refused(gpt):
    model = gpt.build(True, sf.quant.CurrentScaling(), gradient_accumulation_fusion=True)
    vars(model.decoder.layers[0].self_attention.linear_qkv.weight)["__fsdp_param__"] = True
    with pytest.raises(ValueError, match="Megatron-FSDP"):
        gpt.losses(model, gpt.batch())


def test_every_refused_setting_exists_and_is_off_by_default(megatron):
    from steadfuse.integrations.megatron import settings

    fixed, config = settings.FIXED | settings.FIXED_FOR_GROUPED_EXPERTS, megatron.config_of()
    assert {name: getattr(config, name) for name in fixed} == fixed
