"""One of two CPU processes: `steadfuse run mcore_ranks.py FOLDER RANK`.

For each way of dividing a model, it loads a checkpoint of the local spec, takes a clipped step of
SGD, and saves. The result, loaded undivided, must have moved as the local spec's model did.
"""

import sys
from pathlib import Path

import mcore_gpt as gpt
import pytest
import torch
from mcore_models import BIASED, QWEN, SMOOTH
from megatron.core.pipeline_parallel import get_forward_backward_func

import steadfuse as sf

TENSOR = dict(tensor_model_parallel_size=2)
EXPERT = dict(expert_model_parallel_size=2, expert_tensor_parallel_size=1)
DENSE = dict(softmax_type="learnable", qk_layernorm=True)
ROUTED = dict(moe_layer_freq=[0, 1], moe_aux_loss_coeff=0.0)
DELAYED = sf.quant.DelayedScaling(amax_history_len=2)
# The model, its division, whether sequences are divided too, and the recipe
CASES = [
    (DENSE, TENSOR, False, None),
    (DENSE, TENSOR, False, sf.quant.CurrentScaling()),
    (QWEN | ROUTED, TENSOR, True, None),
    (QWEN | ROUTED | SMOOTH, TENSOR, True, DELAYED),
    (BIASED | ROUTED, TENSOR | EXPERT, True, None),
    (BIASED | ROUTED | SMOOTH, EXPERT, False, DELAYED),
]


def values(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def restore(model, folder):
    model.load_state_dict(gpt.load(gpt.sharded(model), folder))
    return model


def step(model):
    return gpt.Trainer(model, optimizer="sgd", lr=1.0).step(0)


def compare(folder, settings, sizes, sequence_parallel, recipe):
    gpt.divide()
    torch.manual_seed(0)
    local = gpt.build(False, **settings)
    gpt.save(gpt.sharded(local), folder / "before")
    before, expected = values(local), step(local)
    moves = {name: value - before[name] for name, value in values(local).items()}

    gpt.divide(**sizes)
    options = dict(sizes, sequence_parallel=sequence_parallel, gradient_accumulation_fusion=True)
    ours = restore(gpt.build(True, recipe, **settings, **options), folder / "before")
    assert step(ours) == pytest.approx(expected, rel=0.05 if recipe else 1e-4)
    gpt.save(gpt.sharded(ours), folder / "after")

    gpt.divide()
    after = values(restore(gpt.build(False, **settings), folder / "after"))
    got = {name: value - before[name] for name, value in after.items()}
    gpt.assert_near(got, moves, 0.4 if recipe else 2e-3)


def compare_overlap():
    """The experts wait for their parameters, though their layers are never called."""
    gpt.divide()
    curves = []
    for overlap in (False, True):
        torch.manual_seed(0)
        trainer = gpt.Trainer(gpt.build(True, **QWEN, bf16=True), True, overlap)
        curves.append([trainer.step(seed) for seed in range(3)])
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def compare_pipeline(folder):
    """Megatron's schedule, with the layers of each stage chosen by their global numbers."""
    gpt.divide()
    torch.manual_seed(0)
    model = QWEN | ROUTED | dict(window_size=(5, 0), window_attn_skip_freq=2)
    gpt.save(gpt.sharded(gpt.build(False, **model)), folder)

    gpt.divide(pipeline_model_parallel_size=2)
    settings = dict(model, pipeline_model_parallel_size=2, pipeline_dtype=torch.float32)
    ours = restore(gpt.build(True, **settings, deallocate_pipeline_outputs=True), folder)

    def forward(seeds, model):
        return gpt.losses(model, gpt.batch(next(seeds))), lambda each: (each.mean(), {})

    sizes = dict(num_microbatches=2, seq_length=gpt.TOKENS, micro_batch_size=2)
    get_forward_backward_func()(
        forward_step_func=forward, data_iterator=iter((0, 1)), model=ours, **sizes
    )
    gpt.divide()
    local = restore(gpt.build(False, **model), folder)
    sum(gpt.losses(local, gpt.batch(i)).mean() / 2 for i in (0, 1)).backward()
    own, expected = f"layers.{torch.distributed.get_rank()}", gpt.gradients(local)
    got = {name.replace("layers.0", own): x for name, x in gpt.gradients(ours).items()}
    gpt.assert_near(got, {name: expected[name] for name in got}, 1e-4)


def main(root, rank):
    torch.set_num_threads(1)
    with gpt.world(root / "store", rank, 2):
        compare_pipeline(root / "pipeline")  # First: its schedule sets up the routers' loss scale.
        for i, case in enumerate(CASES):
            print("case", i, flush=True)
            compare(root / str(i), *case)
        compare_overlap()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
