"""Tiny models of transformers, each beside an accelerated copy."""

import copy

import pytest
import torch
from support import DEVICE

import steadfuse as sf

transformers = pytest.importorskip("transformers", "5.17")

SIZES = dict(vocab_size=101, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=16)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
SIZES |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None)
FAMILIES = {
    "llama": dict(tie_word_embeddings=True),
    "qwen3": dict(use_sliding_window=True, sliding_window=7, max_window_layers=1),
    "qwen3_moe": dict(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, mlp_only_layers=[0]
    ),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=7),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def plain_model(family, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if any(hasattr(module, "has_gate") for module in model.modules()):
        model.set_experts_implementation("eager")
    for parameter in model.parameters():
        if parameter.dim() == 1:  # So that a norm's weight or a bias cannot be left out unseen
            parameter.data += torch.randn_like(parameter) / 4
    return model.to(DEVICE).train()


def pair(family, recipe=None, **options):
    plain = plain_model(family, **options)
    return sf.accelerate(copy.deepcopy(plain), recipe), plain


def tokens(batch=2, n=21):
    ids = torch.randint(2, SIZES["vocab_size"], (batch, n), device=DEVICE)
    return dict(input_ids=ids, labels=ids.clone())


def gradients(model, loss):
    loss.backward()
    named = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach()} | named


def step(model, **batch):
    model.zero_grad()
    return gradients(model, model(**batch).loss)


def assert_alike(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        error = (got[name] - value).float().norm()
        assert error <= tolerance * value.float().norm() + 1e-7, f"{name}: {error}"
