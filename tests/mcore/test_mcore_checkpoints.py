"""State dicts and distributed checkpoints."""

import pytest
import torch
from mcore_models import BIASED
from support import assert_identical
from torch.testing import assert_close

import steadfuse as sf

pytestmark = pytest.mark.uninterpreted

DELAYED = sf.quant.DelayedScaling(amax_history_len=4)


def histories(model):
    return [m.amax_history for m in model.modules() if isinstance(m, sf.nn.AmaxHistory)]


@pytest.mark.parametrize("singleton", [False, True])
@pytest.mark.parametrize("to_ours", [False, True])
def test_checkpoints_move_between_the_specs(gpt, tmp_path, to_ours, singleton):
    ours, local = gpt.build(True, DELAYED, **BIASED), gpt.build(False, **BIASED)
    gpt.results(ours)
    source, target = (local, ours) if to_ours else (ours, local)
    gpt.save(gpt.sharded(source, singleton_local_shards=singleton), tmp_path / "saved")
    state = gpt.load(gpt.sharded(target, singleton_local_shards=singleton), tmp_path / "saved")
    target.load_state_dict(state)
    assert [bool(history.any()) for history in histories(ours)] == [not to_ours] * 8
    for module in ours.modules():
        if hasattr(module, "scaling"):
            module.recipe = None
    assert_close(*[gpt.losses(model, gpt.batch()) for model in (ours, local)], rtol=1e-4, atol=1e-4)


def test_a_state_dict_has_megatrons_keys_and_the_delayed_scales(gpt, tmp_path):
    assert gpt.build(True, DELAYED).state_dict().keys() == gpt.build(False).state_dict().keys()
    source, target = (gpt.build(True, DELAYED, **BIASED) for _ in range(2))
    gpt.results(source)
    torch.save(source.state_dict(), tmp_path / "saved")
    target.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
    assert all(history.any() for history in histories(target))
    assert_identical(histories(target), histories(source))


@pytest.mark.parametrize("sharding", [None, "dp_reshardable", "fully_reshardable"])
def test_training_resumes_bit_for_bit(gpt, tmp_path, sharding):
    def start():
        settings = dict(bf16=True, gradient_accumulation_fusion=True, deterministic_mode=True)
        return gpt.Trainer(gpt.build(True, DELAYED, **BIASED, **settings), sharding is not None)

    first, second = start(), start()
    for seed in range(3):
        first.step(seed)
    first.save(tmp_path / "saved", sharding)
    second.load(tmp_path / "saved", sharding)
    assert_identical(histories(second.model), histories(first.model))
    assert second.step(3) == first.step(3)
    assert_identical(list(second.model.parameters()), list(first.model.parameters()))
