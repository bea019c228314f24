"""Tiny Megatron GPTs, and their training and checkpoints. Importing this imports Megatron."""

import contextlib
import datetime

import torch
import torch.distributed as dist
from mcore_cpu import as_a_gpu
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from support import DEVICE

from steadfuse.integrations.megatron import gpt_spec

ON_GPU = DEVICE.type == "cuda"
VOCABULARY, TOKENS = 64, 24  # Megatron fuses the softmax from 20 keys on.
SIZES = dict(num_layers=2, hidden_size=32, num_attention_heads=4, num_query_groups=2)
SIZES.update(ffn_hidden_size=48, hidden_dropout=0.0, attention_dropout=0.0, init_method_std=0.1)


@contextlib.contextmanager
def world(store, rank=0, size=1):
    backend, timeout = "nccl" if ON_GPU else "gloo", datetime.timedelta(minutes=2)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    try:
        with contextlib.nullcontext() if ON_GPU else as_a_gpu():
            divide()
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def divide(**sizes):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    if ON_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def config_of(**settings):
    if settings.get("bf16"):
        settings["params_dtype"] = torch.bfloat16
    return TransformerConfig(**SIZES | dict(use_cpu_initialization=not ON_GPU) | settings)


def build(ours, recipe=None, **settings):
    """With steadfuse's spec, or Megatron's local one. No parameter starts at a special value."""
    config = config_of(**settings)
    if ours:
        spec = gpt_spec(config, recipe=recipe)
    else:
        spec = get_gpt_decoder_block_spec(config, False, qk_l2_norm=config.qk_l2_norm)
    ends = dict(pre_process=parallel_state.is_pipeline_first_stage())
    ends.update(post_process=parallel_state.is_pipeline_last_stage())
    model = GPTModel(config, spec, VOCABULARY, TOKENS, position_embedding_type="rope", **ends)
    for name, module in model.named_modules():
        if "local_experts" in name and name.endswith("fc2"):
            # SequentialMLP adds its bias in place, to a view where autograd forbids that.
            module.register_forward_hook(lambda _, inputs, out: (out[0].clone(), out[1]))
    with torch.no_grad():
        for name, parameter in model.to(DEVICE).named_parameters():
            if parameter.dim() == 1 or name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def pair(recipe=None, only_ours=None, **settings):
    """Ours and the local one, with the same parameters."""
    local, ours = build(False, **settings), build(True, recipe, **settings | (only_ours or {}))
    ours.load_state_dict(local.state_dict())
    return ours, local


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (2, TOKENS), generator=generator).to(DEVICE)


def losses(model, tokens, mask=None, **keywords):
    positions = torch.arange(tokens.shape[1], device=DEVICE).expand_as(tokens)
    return model(tokens, positions, mask, labels=(tokens + 1) % VOCABULARY, **keywords).float()


def gradients(model):
    """With the experts stacked, whichever spec made them."""
    found = {}
    for name, parameter in model.named_parameters():
        gradient = getattr(parameter, "main_grad", parameter.grad)
        start, separate, end = name.partition("local_experts.")
        name = start + end.partition(".")[2]
        found.setdefault(name, []).append(gradient[None] if separate else gradient)
    return {name: torch.cat(parts) for name, parts in found.items()}


def results(model, *args, **keywords):
    each = losses(model, batch(), *args, **keywords)
    each.mean().backward()
    return dict(losses=each.detach(), **gradients(model))


def assert_near(got, expected, within):
    """Each tensor's error, relative to its norm. That of a few values is noisier."""
    assert got.keys() == expected.keys()
    for name, wanted in expected.items():
        assert got[name].shape == wanted.shape, name
        error = (got[name].float() - wanted.float()).norm() / wanted.float().norm()
        assert error <= within * (2 if wanted.numel() < 16 else 1), f"{name}: {error:.3g}"


def save(state, folder):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(folder))


def load(state, folder):
    return dist_checkpointing.load(state, str(folder), strict="raise_all")


def sharded(model, **metadata):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata=dict(metadata, dp_cp_group=group))


class Trainer:
    """Megatron's own data parallelism, optimizer and clipping, over two microbatches."""

    def __init__(self, model, distributed=False, overlap=False, **settings):
        config = model.config
        wrapped = Float16Module(config, model) if config.bf16 else model
        ddp = dict(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed)
        ddp.update(overlap_grad_reduce=overlap, overlap_param_gather=overlap, bucket_size=500)
        self.model = model
        self.ddp = DistributedDataParallel(config, DistributedDataParallelConfig(**ddp), wrapped)
        settings = dict(lr=0.01, weight_decay=0.0, clip_grad=0.5) | settings
        settings.update(bf16=config.bf16, params_dtype=config.params_dtype)
        settings.update(use_distributed_optimizer=distributed, overlap_param_gather=overlap)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(**settings), [self.ddp])

    def accumulate(self, seed):
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        total = 0
        for last in (False, True):
            with contextlib.nullcontext() if last else self.ddp.no_sync():
                loss = losses(self.ddp, batch(2 * seed + last)).mean() / 2
                loss.backward()
            total += loss.item()
        finalize_model_grads([self.ddp])
        return total

    def step(self, seed):
        """The loss, and the gradient's norm."""
        loss = self.accumulate(seed)
        stepped, norm, _ = self.optimizer.step()
        assert stepped
        return loss, float(norm)

    def _state(self, sharding, loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = dict(distrib_optim_sharding_type=sharding, dp_cp_group=group)
        model = sharded(self.model)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=loading, metadata=metadata)
        return dict(model=model, optimizer=optimizer)

    def save(self, folder, sharding):
        save(self._state(sharding, False), folder)

    def load(self, folder, sharding):
        state = load(self._state(sharding, True), folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
