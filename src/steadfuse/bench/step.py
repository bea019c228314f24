"""A whole training step of a model of transformers, in bfloat16, with clipping and AdamW."""

import contextlib
import copy
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, peer
from steadfuse.integrations.transformers import accelerate
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.optim import FusedAdam

_LLAMA = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=128256)
_QWEN = dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, head_dim=128)
# The model's type, its configuration, and the batch
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "Llama": ("llama", dict(_LLAMA, num_key_value_heads=8, tie_word_embeddings=True), (2, 4096)),
    "gpt-oss": (
        "gpt_oss",
        dict(num_hidden_layers=4, num_local_experts=32, vocab_size=32000),
        (2, 4096),
    ),
    "Qwen3": ("qwen3", dict(_QWEN, num_attention_heads=16, num_key_value_heads=8), (7, 1500)),
    "Qwen3-MoE": ("qwen3_moe", dict(num_hidden_layers=4, moe_intermediate_size=768), (5, 3000)),
}
_TINY = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=99)
_FP8_ERROR = 0.03  # Of the gradient's norm
_RATE = 1e-12  # The work is the same, and every contender finds the same weights.


def cases(device: torch.device) -> Iterator[Case]:
    models = MODELS if device.type == "cuda" else {"Llama": ("llama", _TINY, (2, 40))}
    for name in models if importlib.util.find_spec("transformers") else ():
        kind, options, batch = models[name]
        yield Case(f"{name} {batch[0]} x {batch[1]}", partial(_work, kind, options, batch, device))


def _work(kind: str, options: dict[str, Any], batch: tuple[int, int], device: torch.device) -> Work:
    """The contenders share the parameters, and the peers an optimizer."""
    transformers = peer("transformers")
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **options)
    attention = "flex_attention" if kind == "gpt_oss" else "sdpa"  # SDPA has no sinks.
    with device:
        original = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        ).train()
    if any("experts" in name for name, _ in original.named_modules()):
        original.set_experts_implementation("grouped_mm")
    parameters = list(original.parameters())
    ids = torch.randint(config.vocab_size, batch, device=device)
    theirs = torch.optim.AdamW(parameters, _RATE, fused=True)
    moments: dict[str, Any] = dict.fromkeys(["exp_avg_dtype", "exp_avg_sq_dtype"], torch.bfloat16)
    fused = FusedAdam(parameters, _RATE, weight_decay=0.01, max_grad_norm=1.0, **moments)

    def twin() -> Any:
        return copy.deepcopy(original, {id(p): p for p in parameters})

    def their_update() -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        theirs.step()
        return norm

    def our_update() -> Any:
        fused.step()
        return fused.grad_norm

    def step(
        model: Any,
        update: Callable[[], Tensor] = their_update,
        allowed: float = 0,
        scope: Any = contextlib.nullcontext,
    ) -> Any:
        def call() -> Any:
            with scope():
                loss = model(ids, labels=ids).loss
            loss.backward()
            norm = update()
            theirs.zero_grad()
            return allowed, torch.stack([loss.detach(), norm.float().reshape(())])

        return call

    def ours(name: str | None) -> Any:
        model = accelerate(twin(), NAMED[name] if name else None)
        return step(model, our_update, _FP8_ERROR if name else 0)

    def compiled(whole: bool) -> Any:
        model = twin()
        for part in [model] if whole else model.model.layers:
            part.compile(dynamic=False)
        return step(model)

    def liger() -> Any:
        """It also patches the model's file, which the other contenders must not see."""
        model, names = twin(), vars(sys.modules[type(original).__module__])
        apply, before = (
            peer("liger_kernel.transformers")._apply_liger_kernel_to_instance,
            dict(names),
        )
        apply(model)
        after = dict(names)
        names.update(before)
        return step(model, scope=partial(mock.patch.dict, names, after))

    expected: list[Tensor] = []

    def error(result: Any) -> float:
        if not expected:
            expected.append(step(original)()[1])
        return max(float((result[1] / expected[0] - 1).abs().max()) - result[0], 0)

    contenders: dict[str, Contender] = {OURS: partial(ours, None)}
    contenders |= {f"{OURS} {name}": partial(ours, name) for name in ("current", "delayed")}
    contenders["transformers"] = partial(step, original)
    if device.type == "cuda":
        contenders |= {"compile": partial(compiled, False), "Liger": liger}
        if kind == "llama":
            contenders["compile whole"] = partial(compiled, True)
    return Work(contenders, error)
