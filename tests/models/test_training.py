"""An accelerated model in the loops that people train with."""

import copy
import datetime
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from zoo import assert_alike, every_family, gradients, pair, plain_model, step, tokens, transformers

import steadfuse as sf
from steadfuse.demo import text
from steadfuse.ops.quant.recipes import NAMED

pytestmark = pytest.mark.uninterpreted
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def curve(model, steps):
    """Each tenth's mean loss, on real text."""
    data = text.load(None).long().to(DEVICE) % 99 + 2
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for batch in data[: steps * 128].view(steps, 4, 32):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            loss = model(batch, labels=batch).loss
        model.zero_grad()
        losses.append(gradients(model, loss)["loss"])
        optimizer.step()
    return torch.stack(losses).view(10, -1).mean(1)


@every_family
def test_200_steps_follow_the_loss_curve(family):
    ours, plain = pair(family, initializer_range=0.02)
    others = [sf.accelerate(copy.deepcopy(plain), NAMED["current"])] * (DEVICE.type == "cuda")
    expected = curve(plain, 200)
    assert expected[-1] < 0.85 * expected[0]
    for model in (ours, *others):
        torch.testing.assert_close(curve(model, 200), expected, rtol=0.02, atol=0)


def test_a_pretrained_model_keeps_its_loss():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    except OSError as error:
        pytest.skip(f"cannot get {PRETRAINED}: {error}")
    prose = (Path(__file__).parents[2] / "README.md").read_text()
    ids = tokenizer(prose, return_tensors="pt").input_ids[:, :600].to(DEVICE)
    expected = model.to(DEVICE)(ids, labels=ids).loss.item()
    output = sf.accelerate(model)(ids, labels=ids)
    assert output.logits.operands is not None
    assert output.loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recipe", [None, NAMED["current"]], ids=["plain", "FP8"])
@pytest.mark.parametrize("first", ["accelerate", "peft"])
def test_lora(first, recipe):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "v_proj", "down_proj"]
        config = peft.LoraConfig(
            r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    plain, batch = plain_model("qwen3", initializer_range=0.05), tokens()
    ours = copy.deepcopy(plain)
    ours = (
        sf.accelerate(adapted(ours), recipe)
        if first == "peft"
        else adapted(sf.accelerate(ours, recipe))
    )
    assert ours(**batch).logits.operands is not None
    got, expected = step(ours, **batch), step(adapted(plain), **batch)
    if recipe:  # One adapter has too few values for FP8's noise to average out.
        got, expected = (
            {"all": torch.cat([g.flatten() for g in each.values() if g.dim()])}
            for each in (got, expected)
        )
    assert_alike(got, expected, 0.25 if recipe else 1e-4)
    replaced = sf.explain_accelerate(ours).replaced
    assert ("model.layers.0.self_attn.q_proj.base_layer" in replaced) == bool(recipe)
    assert not any("lora" in name for name in replaced)


def train(model, folder, resume=None, **options):
    pytest.importorskip("accelerate")
    torch.manual_seed(1)
    rows = [tokens(1, 24)["input_ids"][0].cpu() for _ in range(16)]
    data = [
        dict(input_ids=row, labels=row.where(torch.arange(24) > i, -100))
        for i, row in enumerate(rows)
    ]
    options |= dict(max_steps=4, save_steps=2, gradient_accumulation_steps=2, learning_rate=1e-3)
    options |= dict(per_device_train_batch_size=2, use_cpu=DEVICE.type == "cpu", report_to=[])
    arguments = transformers.TrainingArguments(
        str(folder), disable_tqdm=True, adam_epsilon=1e-4, **options
    )
    transformers.Trainer(model, arguments, train_dataset=data).train(resume)
    return model.state_dict()


def test_trainer_accumulates_as_it_did(tmp_path):
    ours, plain = pair("llama")
    assert_alike(train(ours, tmp_path / "ours"), train(plain, tmp_path / "plain"))


@pytest.mark.parametrize("name", [None, "delayed"])
def test_trainer_resumes(name, tmp_path):
    whole, resumed = (pair("qwen3", NAMED.get(name))[0] for _ in range(2))
    expected = train(whole, tmp_path)
    assert_alike(train(resumed, tmp_path, str(tmp_path / "checkpoint-2")), expected, 1e-6)


def test_trainer_s_mixed_precision_makes_no_logits(tmp_path, monkeypatch):
    from steadfuse.integrations.transformers.logits import DeferredLogits

    (model, _), outputs = pair("llama"), []
    model.register_forward_hook(lambda *call: outputs.append(call[2].logits))
    monkeypatch.delattr(DeferredLogits, "made")
    train(model, tmp_path, bf16=True)
    assert [(type(logits), logits.dtype) for logits in outputs] == [
        (DeferredLogits, torch.float32)
    ] * 8


def on_a_rank(rank, ranks, store):
    backend, timeout = "nccl" if DEVICE.type == "cuda" else "gloo", datetime.timedelta(seconds=200)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    mesh = init_device_mesh(DEVICE.type, (ranks,))
    for family, form in [
        ("llama", "DDP"),
        ("gpt_oss", "DDP"),
        ("llama", "FSDP2"),
        ("gpt_oss", "FSDP2"),
        ("qwen3_moe", "head"),
    ]:
        torch.manual_seed(0)
        (ours, plain), batch = pair(family), tokens(2 * ranks)
        model = ours
        if form == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(
                ours, find_unused_parameters=family == "llama"
            )
        else:
            for part in (*ours.model.layers, *[ours.lm_head] * (form == "head"), ours):
                fully_shard(part, mesh=mesh)
        for _ in range(2):
            ours.zero_grad()
            output = model(**{name: x.chunk(ranks)[rank] for name, x in batch.items()})
            got = gradients(ours, output.loss)
        got = {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in got.items()}
        expected = step(plain, **batch)
        assert_alike(got | {"loss": expected["loss"]}, expected)
        assert (getattr(output.logits, "operands", None) is None) == (
            form == "head"
        ) or form == "DDP"
        logits = plain(**batch).logits.chunk(ranks)[rank]
        torch.testing.assert_close(output.logits + 0, logits, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path):
    ranks = 1 if DEVICE.type == "cuda" else 2
    torch.multiprocessing.spawn(on_a_rank, (ranks, tmp_path / "store"), ranks)


def test_the_example(tmp_path, monkeypatch, capsys):
    pytest.importorskip("accelerate")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "end": 1, "a": 2, "b": 3}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    before = plain_model("llama")
    before.save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b b " * 99)
    arguments = [tmp_path, tmp_path / "text", tmp_path / "out", "--steps", 3, "--length", 32]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune.py"), run_name="__main__")
    assert "sf.attention" in capsys.readouterr().out
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").to(DEVICE)
    ids = torch.tensor([[2, 3, 3] * 5], device=DEVICE)
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss
