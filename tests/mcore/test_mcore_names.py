"""An unmodified Megatron GPT, through apex's names."""

import collections
import sys

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.uninterpreted

FUSIONS = dict(masked_softmax_fusion=True, gradient_accumulation_fusion=True)


@pytest.fixture
def calls(gpt, monkeypatch):
    counts = collections.Counter()

    def count(module, name):
        function = getattr(__import__(module), name)

        def counted(*args):
            counts[name] += 1
            return function(*args)

        monkeypatch.setattr(sys.modules[module], name, counted)

    count("scaled_upper_triang_masked_softmax_cuda", "forward")
    count("scaled_upper_triang_masked_softmax_cuda", "backward")
    count("fused_weight_gradient_mlp_cuda", "wgrad_gemm_accum_fp32")
    return counts


def without_apex(gpt, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setattr("megatron.core.ops.norm.fused_layer_norm.HAVE_FUSED_LAYER_NORM", False)
        model = gpt.build(False, **settings)
    assert type(model.decoder.final_layernorm) is torch.nn.LayerNorm
    return model


@pytest.mark.parametrize("distributed", [False, True], ids=["Float16", "Distributed"])
def test_training_in_bf16_with_the_fusions_follows_plain_pytorch(
    gpt, calls, monkeypatch, distributed
):
    trainer = gpt.Trainer(gpt.build(False, bf16=True, **FUSIONS), distributed)
    plain = without_apex(gpt, monkeypatch)
    plain.load_state_dict(trainer.model.state_dict())
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, weight_decay=0)
    curve = []
    for seed in range(8):
        optimizer.zero_grad()
        loss = sum(gpt.losses(plain, gpt.batch(2 * seed + i)).mean() / 2 for i in (0, 1))
        loss.backward()
        if seed == 0:
            trainer.accumulate(seed)
            gpt.assert_near(gpt.gradients(trainer.model), gpt.gradients(plain), 0.05)
            # Two microbatches of two layers, each with four linear ones, and the output's
            assert calls == dict(forward=4, backward=4, wgrad_gemm_accum_fp32=18)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        assert trainer.step(seed) == pytest.approx((loss.item(), norm.item()), rel=0.05)
        curve.append(loss.item())
    assert curve[-1] < 0.8 * curve[0]


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_a_clipped_step_in_fp32_is_pytorchs(gpt, monkeypatch, kind):
    trainer = gpt.Trainer(gpt.build(False, **FUSIONS), optimizer=kind, adam_eps=1e-3)
    assert type(trainer.optimizer.chained_optimizers[0].optimizer).__name__.startswith("Fused")
    plain = without_apex(gpt, monkeypatch)
    plain.load_state_dict(trainer.model.state_dict())
    sum(gpt.losses(plain, gpt.batch(i)).mean() / 2 for i in (0, 1)).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    if kind == "adam":
        torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3).step()
    else:
        torch.optim.SGD(plain.parameters(), 0.01).step()
    trainer.step(0)
    assert_close(list(trainer.model.parameters()), list(plain.parameters()))
