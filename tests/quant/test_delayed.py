"""Delayed scaling's state: when it advances, to what, and how it is kept."""

import io

import pytest
import torch
import torch.distributed as dist
from layers import error, layer, step
from support import DEVICE, assert_identical, randn
from torch.utils.checkpoint import checkpoint

import steadfuse as sf
from steadfuse.quant import CurrentScaling, DelayedScaling

RECIPE = DelayedScaling(amax_history_len=4)


def full(value, cols=48):
    return torch.full((4, cols), float(value), dtype=torch.bfloat16, device=DEVICE)


def steps_taken(module):
    return int(module.scaling.amax_history[:, 0].count_nonzero())


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [448, 64, 16, 16, 16, 64, 128, 128, 128]),
        ({"margin": 1}, [224, 32, 8, 8, 8, 32, 64, 64, 64]),
        ({"amax_compute_algo": "most_recent"}, [448, 64, 16, 64, 64, 128, 128, 128, 128]),
    ],
)
def test_the_scale_follows_the_history(options, scales):
    recipe = DelayedScaling(amax_history_len=3, **options)
    history = sf.nn.AmaxHistory(recipe)
    for amax, scale in zip([0, 7, 28, 7, 0, 3.5, torch.inf, torch.nan, 0], scales, strict=True):
        history.advance(torch.tensor([amax], device=DEVICE))
        if amax == 3.5:
            assert history.amax_history.flatten().tolist() == [0, 0, 3.5]
        assert 1 / sf.quant.quantize(
            full(1), recipe, amax=history.amax[0]
        ).scales.item() == pytest.approx(scale)


def test_a_layer_advances_once_after_backward():
    module = layer(RECIPE)
    y = module(full(7)) + module(full(14))
    with torch.no_grad():
        module(full(1000))
    assert not module.scaling.amax.any()
    y.backward(full(3.5, 40))
    weight = module.weight.abs().max().float().item()
    assert module.scaling.amax_history.tolist() == [[0] * 3] * 3 + [[14, weight, 3.5]]
    assert module.scaling.amax.tolist() == [14, weight, 3.5]


def test_the_first_step_is_measured_and_the_next_is_not():
    module, x = layer(RECIPE, bias=False), randn(20, 48, dtype=torch.bfloat16)
    dy = 1e-7 * randn(20, 40, dtype=torch.bfloat16)  # At a scale of 1, all of it would be zero.
    first = step(module, x, dy=dy)
    assert_identical(first, step(layer(CurrentScaling(), bias=False), x, dy=dy))
    assert error(step(module, 8 * x, dy=dy)[0], 8 * first[0]) > 0.3  # Clipped
    assert error(step(module, 8 * x, dy=dy)[0], 8 * first[0]) < 1e-2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_even_for_a_layer_used_twice(reentrant):
    plain, kept = layer(RECIPE, n=48), layer(RECIPE, n=48)

    def twice(x):
        return checkpoint(
            kept, checkpoint(kept, x, use_reentrant=reentrant), use_reentrant=reentrant
        )

    for size in (1, 3, 2):
        x = size * randn(20, 48, dtype=torch.bfloat16)
        assert_identical(step(kept, x, twice), step(plain, x, lambda x: plain(plain(x))))
        assert_identical(kept.state_dict(), plain.state_dict())
    assert steps_taken(kept) == 3


@pytest.mark.uninterpreted
def test_compiled_eager_and_recomputed_calls_share_one_step():
    torch.compiler.reset()
    plain, module = layer(RECIPE, n=48), layer(RECIPE, n=48)
    compiled = torch.compile(module, backend="aot_eager")

    def twice(x):
        for _ in range(2):
            x = checkpoint(compiled, x, use_reentrant=True)
        return x

    for size in (1, 3, 2):
        x = size * randn(20, 48, dtype=torch.bfloat16)
        assert_identical(step(module, x, twice), step(plain, x, lambda x: plain(plain(x))))
    step(module, x, lambda x: module(compiled(x)))
    step(plain, x, lambda x: plain(plain(x)))
    assert_identical(module.state_dict(), plain.state_dict())


def test_a_frozen_layer_measures_its_input():
    module, x = layer(RECIPE), randn(20, 48, dtype=torch.bfloat16)
    step(module, x)
    module.weight.requires_grad_(False)
    assert_identical(module(8 * x), layer(CurrentScaling())(8 * x))


def test_saved_state_serves_another_format_and_margin():
    module, x = layer(RECIPE), randn(20, 48, dtype=torch.bfloat16)
    step(module, x)
    other, fresh = (layer(DelayedScaling(fp8_format="e4m3", margin=2)) for _ in range(2))
    other.load_state_dict(module.state_dict())
    assert_identical(step(other, x), step(fresh, x))
    with pytest.raises(RuntimeError, match=r"scaling.amax and its history must be \[3\]"):
        other.load_state_dict(module.state_dict() | {"scaling.amax": torch.ones(2)})


def test_a_failed_backward_pass_leaves_no_trace():
    module, x = layer(RECIPE), full(1000).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:
        module(x).sum().backward()
    step(module, full(7))
    assert (module.scaling.amax[0].item(), steps_taken(module)) == (7, 1), failure


def test_state_stays_fp32_and_resumes_bit_for_bit():
    module, file = layer(RECIPE, dtype=torch.float32), io.BytesIO()
    step(module, randn(20, 48))
    before = module.scaling.amax.clone()
    assert_identical(module.half().bfloat16().scaling.amax, before)
    torch.save(module.state_dict(), file)
    file.seek(0)
    resumed = layer(RECIPE)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    for x in randn(3, 20, 48, dtype=torch.bfloat16):
        assert_identical(step(resumed, x), step(module, x))
    assert_identical(resumed.state_dict(), module.state_dict())


@pytest.mark.parametrize(("length", "kept"), [(1, [0]), (2, [0, 3]), (6, [0, 0, 0, 1, 2, 3])])
def test_a_history_of_another_length_keeps_the_newest(length, kept):
    module, other = layer(RECIPE), layer(DelayedScaling(amax_history_len=length))
    for size in (1, 2, 3):
        step(module, full(size))
    other.load_state_dict(module.state_dict())
    assert other.scaling.amax_history[:, 0].tolist() == kept


def test_another_recipe_or_a_plain_checkpoint_resets_the_state():
    module = layer(RECIPE)
    step(module, full(1))
    module.recipe = DelayedScaling(amax_history_len=4)
    assert steps_taken(module) == 1
    module.recipe = DelayedScaling(margin=1)
    assert steps_taken(module) == 0
    step(module, full(1))
    module.load_state_dict(layer(None).state_dict())
    assert (steps_taken(module), module.scaling.amax.tolist()) == (0, [0, 0, 0])
    module.recipe = None
    assert list(module.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("way", ["to_empty", "assign", "attributes"])
def test_built_on_the_meta_device(way):
    with torch.device("meta"):
        module = sf.nn.Linear(48, 40, recipe=RECIPE, dtype=torch.bfloat16)
    source = layer(None)
    if way == "to_empty":
        assert not module.to_empty(device=DEVICE).scaling.amax_history.any()
    if way == "attributes":
        module.weight, module.bias = source.weight, source.bias
        torch.inference_mode()(module)(full(1))
    else:
        module.load_state_dict(source.state_dict(), assign=way == "assign")
    assert_identical(step(module, full(1)), step(layer(RECIPE), full(1)))


def _rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layers = [layer(RECIPE, amax_reduction_group=g) for g in (dist.group.WORLD, None) * 2]
    sum(module(full(7 << rank)) for module in layers).sum().backward()
    assert [module.scaling.amax[0].item() for module in layers] == [14, 7 << rank] * 2
    wrapped = torch.nn.parallel.DistributedDataParallel(layer(RECIPE))
    for _ in range(2):  # DDP leaves each rank its own.
        wrapped(full(7 << rank)).sum().backward()
    assert wrapped.module.scaling.amax_history[2:, 0].tolist() == [7 << rank] * 2
    dist.destroy_process_group()


@pytest.mark.uninterpreted
def test_a_group_shares_the_largest_amax(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
