"""An accelerated model gives the loss, gradients and logits of the model itself."""

import copy
import io

import pytest
import torch
from support import BACKEND, DEVICE, assert_identical
from zoo import assert_alike, every_family, gradients, pair, plain_model, step, tokens, transformers

import steadfuse as sf
from steadfuse.ops.quant.recipes import NAMED

pytestmark = pytest.mark.uninterpreted


@every_family
@pytest.mark.parametrize("use_cache", [False, True])
def test_loss_and_gradients(family, use_cache):
    batch = tokens() | dict(use_cache=use_cache, output_router_logits=True)
    assert_alike(*(step(model, **batch) for model in pair(family)))


@every_family
def test_all_of_a_family_is_replaced(family):
    report = sf.explain_accelerate(pair(family, NAMED["current"])[0])
    left = {name.rpartition(".")[2] for name in report.left}
    assert left <= {"embed_tokens", "gate", "router"}
    assert report.replaced["model.layers.1.self_attn"] == "sf.attention and sf.rope"
    assert "model.layers.*.input_layernorm (2): sf.rms_norm" in str(report)


@every_family
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_is_as_accurate(family, autocast):
    """Each token takes every expert, since a rounding could change a choice."""
    (ours, plain), batch = pair(family, num_experts_per_tok=4, swiglu_limit=99.0), tokens(4, 40)
    exact = step(copy.deepcopy(plain), **batch)

    def error(model):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = (model if autocast else model.bfloat16())(**batch).loss
        got = gradients(model, loss)
        return sum((got[name] - value).norm() / value.norm() for name, value in exact.items())

    assert error(ours) < 1.5 * error(plain)


@every_family
@pytest.mark.parametrize(
    "hidden",
    [slice(15, None), slice(6), slice(4, 9), slice(0)],
    ids=["right", "left", "hole", "none"],
)
def test_padding(family, hidden):
    batch = tokens()
    batch["attention_mask"] = real = torch.ones_like(batch["labels"])
    real[0, hidden] = 0
    batch["labels"][(real * real.roll(1, 1)) == 0] = -100
    assert_alike(*(step(model, **batch) for model in pair(family)))


@every_family
@pytest.mark.parametrize("form", ["positions", "positions and cache", "lengths", "two rows"])
def test_packed_documents_are_as_if_alone(family, form):
    (ours, plain), documents = pair(family), [tokens(1, n) for n in (17, 3, 11, 9)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=form == "lengths")
    batch = collate([dict(input_ids=d["input_ids"][0].tolist()) for d in documents])
    batch = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in batch.items()}
    if form == "two rows":
        batch = {name: value.view(2, 20) for name, value in batch.items()}
    alone = sum(plain(**document, num_items_in_batch=36).loss for document in documents)
    got = step(ours, **batch, use_cache=form in ("positions and cache", "lengths"))
    assert_alike(got, gradients(plain, alone))


@pytest.mark.parametrize("side", ["left", "right"])
def test_documents_stay_apart_beside_padding(side):
    (ours, plain), batch = pair("llama"), tokens(2, 20)
    positions = torch.tensor([*range(5, 14), *range(2, 13)], device=DEVICE).expand(2, -1)
    real = torch.ones_like(positions)
    real[1, 0 if side == "left" else -1] = 0
    got = ours(batch["input_ids"], attention_mask=real, position_ids=positions).logits[0]
    alone = plain(batch["input_ids"][:1, 9:], position_ids=positions[:1, 9:]).logits[0]
    torch.testing.assert_close(got[9:], alone, rtol=1e-4, atol=1e-4)


def test_positions_that_are_made_within_the_model():
    def restarting(_, args, kwargs):
        return args, kwargs | dict(position_ids=torch.arange(21, device=DEVICE)[None] % 8)

    models, batch = pair("llama"), tokens() | dict(use_cache=False)
    for model in models:
        model.model.register_forward_pre_hook(restarting, with_kwargs=True)
    assert_alike(*(step(model, **batch) for model in models))


def test_padding_on_the_right_has_its_logits_too():
    batch = tokens()
    batch["attention_mask"] = (torch.arange(21) < torch.tensor([[13], [21]])).to(DEVICE)
    assert_alike(*(step(model, **batch) for model in pair("llama")))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_mask_of_the_caller_s_own(family):
    mask = torch.zeros(2, 1, 21, 21, device=DEVICE).masked_fill(
        torch.rand(21, 21, device=DEVICE) < 0.3, -1e9
    )
    batch = tokens() | dict(attention_mask=mask)
    assert_alike(*(step(model, **batch) for model in pair(family)))


@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    (ours, plain), batch, calls = pair(family), tokens(), []
    ours.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    ours.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_alike(step(ours, **batch), step(plain, **batch))
    assert len(calls) == 2


@every_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(family, cache):
    prompts = tokens(2, 9)["input_ids"]
    prompts[0, :3] = 0
    options = dict(
        attention_mask=prompts != 0, max_new_tokens=5, do_sample=False, disable_compile=True
    )
    options |= dict(cache_implementation=cache, return_dict_in_generate=True, output_logits=True)
    got, expected = (model.eval().generate(prompts, **options) for model in pair(family))
    assert_identical(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_logits_are_made_only_when_read_and_are_those_of_the_forward_pass():
    (ours, plain), batch = pair("llama"), tokens()
    output = ours(**batch)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert output.logits.operands is not None
    expected = plain(**batch).logits.detach()
    torch.testing.assert_close(output.logits.detach(), expected, rtol=1e-4, atol=1e-4)
    assert output.logits.argmax(-1).tolist() == expected.argmax(-1).tolist()
    assert output.logits.tolist() == output.logits.detach().cpu().numpy().tolist()
    assert type(ours(batch["input_ids"]).logits) is torch.Tensor


def test_a_loss_of_the_logits_has_its_gradient():
    def both(model, batch):
        output = model(**batch)
        logits = output.logits
        logits /= 2
        logits[:, 0] = 0
        return gradients(model, output.loss + logits.logsumexp(-1).square().mean())

    batch = tokens()
    assert_alike(*(both(model, batch) for model in pair("qwen3")))


def test_the_model_s_loss_function_takes_its_logits_again():
    def again(model, batch):
        logits = model(**batch).logits.float()
        return gradients(model, model.loss_function(logits, batch["labels"].flip(1), 101))

    batch = tokens()
    assert_alike(*(again(model, batch) for model in pair("qwen3")))


def test_hooks_and_hidden_states_see_what_they_did():
    def seen(model, batch):
        found, layer = [], model.model.layers[0]
        for module in (layer.post_attention_layernorm, layer.mlp.act_fn, model.lm_head):
            module.register_forward_hook(lambda _, args, y: found.extend([*args, y]))
        return [model(**batch, output_hidden_states=True).hidden_states, found]

    batch = tokens()
    torch.testing.assert_close(
        *(seen(model, batch) for model in pair("llama")), rtol=1e-4, atol=1e-4
    )


@every_family
def test_what_is_saved_is_the_plain_model(family, tmp_path):
    ours, plain = pair(family, NAMED["current"])
    assert_identical(ours.state_dict(), plain.state_dict())
    ours.save_pretrained(tmp_path)
    assert "steadfuse" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is type(plain)
    assert_identical(loaded.state_dict(), plain.state_dict())


def test_copies_and_a_second_call():
    (ours, plain), batch, file = pair("gpt_oss", NAMED["delayed"]), tokens(), io.BytesIO()
    torch.save(ours, file)
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert sf.explain_accelerate(twin) == sf.explain_accelerate(ours)
        assert_alike(step(sf.accelerate(twin), **batch), step(plain, **batch))
    assert not sf.explain_accelerate(plain).replaced


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_fp8_is_near(family, name):
    options = dict(num_experts_per_tok=4, initializer_range=0.05)
    batch = tokens(4, 40)
    got, expected = (step(model, **batch) for model in pair(family, NAMED[name], **options))
    assert got["loss"] != expected["loss"]
    matrices = [name for name, gradient in expected.items() if gradient.dim() > 1]
    assert_alike(*({name: each[name] for name in matrices} for each in (got, expected)), 0.25)


@pytest.mark.parametrize(
    ("family", "options", "replaced"),
    [
        ("mistral", dict(sliding_window=5), "sf.attention and sf.rope"),
        ("mixtral", dict(num_local_experts=4), "sf.moe"),
        ("gemma2", {}, "sf.rope, but not the attention: it caps its scores"),
        ("glm4", {}, "sf.attention"),  # Its pairs are neighbours.
        ("granite", dict(logits_scaling=2.0, residual_multiplier=0.5), "sf.rms_norm"),
        ("doge", {}, "sf.rms_norm"),  # It reads its mask.
        ("llama", dict(head_dim=264), "sf.rms_norm"),
        ("llama", dict(hidden_act="gelu"), "sf.rms_norm"),
        ("gpt2", dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), None),
    ],
)
def test_other_models_get_what_applies(family, options, replaced):
    (ours, plain), batch = pair(family, **options), tokens()
    assert replaced is None or replaced in sf.explain_accelerate(ours).replaced.values()
    assert_alike(step(ours, **batch), step(plain, **batch))


@pytest.mark.parametrize("whole", [False, True])
def test_it_still_compiles(whole):
    torch.compiler.reset()
    (ours, plain), batch = pair("gpt_oss", num_hidden_layers=1), tokens()
    (ours if whole else ours.model.layers[0]).compile(backend=BACKEND)
    assert_alike(step(ours, **batch), step(plain, **batch))


@pytest.mark.gpu
@every_family
@pytest.mark.parametrize("name", [None, "delayed"])
def test_a_step_does_not_wait_for_the_gpu(family, name):
    model, batch = pair(family, NAMED.get(name))[0].bfloat16(), tokens() | dict(use_cache=False)
    step(model, **batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(model, **batch)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_delayed_scaling_adds_only_its_state():
    ours, plain = pair("gpt_oss", NAMED["delayed"])
    step(ours, **tokens())
    added = {key: x for key, x in ours.state_dict().items() if key not in plain.state_dict()}
    assert all("scaling.amax" in key and x.any() for key, x in added.items())
    assert "model.layers.0.mlp.experts.down_proj_scaling.amax" in added
    ours.load_state_dict(plain.state_dict())
    assert sf.accelerate(ours).state_dict().keys() == plain.state_dict().keys()


def test_the_report_says_why_the_loss_is_left():
    left = sf.explain_accelerate(pair("gemma2")[0]).left
    assert left["lm_head"] == "the model scales or caps its logits"


def test_a_second_call_finds_a_resized_head():
    model = pair("qwen3")[0]
    model.resize_token_embeddings(120, mean_resizing=False)
    assert "lm_head" in sf.explain_accelerate(model).left
    assert sf.accelerate(model)(**tokens()).logits.operands is not None


def test_pieces_can_be_skipped():
    model = sf.accelerate(
        plain_model("qwen3_moe"), skip=["attention", "experts", "rope", "loss", "mlp"]
    )
    assert set(sf.explain_accelerate(model).replaced.values()) == {
        "sf.rms_norm",
        "the residual is added within the norm",
    }
    assert type(model(**tokens()).logits) is torch.Tensor


def test_bad_input():
    with pytest.raises(TypeError, match="a model of transformers, got Linear"):
        sf.accelerate(torch.nn.Linear(2, 2))
    model = plain_model("llama")
    with pytest.raises(TypeError, match="recipe"):
        sf.accelerate(model, "fp8")
    with pytest.raises(ValueError, match="skip must be a list"):
        sf.accelerate(model, skip="loss")
    assert not sf.explain_accelerate(model).replaced
