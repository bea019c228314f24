"""Gated experts from and to bfloat16, with every cast: on sorted rows, and as a whole layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, peer
from steadfuse.nn import GroupedMLP, MoE
from steadfuse.ops.quant.recipes import NAMED

_FP8_ERROR = 0.12  # Of a gradient that has been through three products
_RECIPES = ("current", "delayed", "block")


class Size(NamedTuple):
    tokens: int
    hidden: int
    features: int
    experts: int
    choices: int | None = None  # None for rows that are sorted already


def cases(device: torch.device) -> Iterator[Case]:
    mlps = [Size(65536, 2048, 768, 128), Size(4096, 2048, 768, 128), Size(16384, 4096, 14336, 8)]
    layers = [Size(8192, 2880, 2880, 32, 4), Size(32768, 2048, 768, 128, 8)]
    others = [Size(30001, 1536, 1000, 48), Size(5003, 7168, 2048, 16, 2), Size(256, 512, 256, 8, 2)]
    if device.type != "cuda":
        mlps, layers, others = [Size(48, 32, 16, 4)], [Size(24, 32, 16, 4, 2)], []
    variants = [(size, "") for size in mlps + layers + others]
    variants += [(size, " skewed") for size in mlps[:1] + layers]
    variants += [(size, " forward") for size in layers]
    for size, variant in variants:
        tokens, hidden, features, experts, choices = size
        name = f"{'moe' if choices else 'mlp'} T{tokens} H{hidden} I{features} E{experts}"
        name += f" K{choices}" * bool(choices) + variant
        forward = variant == " forward"
        passes = 1 if forward else 3
        yield Case(
            name,
            partial(_work, size, variant == " skewed", forward, device),
            bytes=passes * 6 * experts * hidden * features,
            flops=passes * 6 * tokens * (choices or 1) * hidden * features,
            saves=forward,
        )


def routing(size: Size, skewed: bool, device: torch.device) -> Tensor:
    """Skewed, half of the tokens choose one expert, and half of the experts get none."""
    scores = torch.rand(size.tokens, size.experts, device=device)
    if skewed:
        scores[:, ::2] = -1
        scores[:, -1] = torch.arange(size.tokens, device=device) % 2 * 3 - 1
    index = scores.topk(size.choices or 1).indices
    return index if size.choices else index.sort(0).values


def _sorted_experts(x: Tensor, ends: Tensor, scale: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    gate, up = torch._grouped_mm(x, gate_up.mT, ends).chunk(2, 1)
    return torch._grouped_mm(torch.nn.functional.silu(gate) * up * scale, down.mT, ends)


def _routed_experts(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Any:
    keys, order = index.flatten().sort(stable=True)
    experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    y = _sorted_experts(x[order // index.shape[1]], ends, weights.view(-1, 1)[order], gate_up, down)
    return y[places].view(*index.shape, -1).sum(1)


def _transformers(size: Size, gate_up: Tensor, down: Tensor) -> Any:
    qwen = peer("transformers.models.qwen3_moe.modeling_qwen3_moe")
    sizes = dict(hidden_size=size.hidden, moe_intermediate_size=size.features)
    config = qwen.Qwen3MoeConfig(num_experts=size.experts, **sizes)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = qwen.Qwen3MoeExperts(config)
    experts.gate_up_proj, experts.down_proj = gate_up, down
    return experts


def _work(size: Size, skewed: bool, forward: bool, device: torch.device) -> Work:
    form = (size.experts, size.hidden, size.features, False, device, torch.bfloat16)
    kind = MoE if size.choices else GroupedMLP
    plain, index = kind(*form), routing(size, skewed, device)
    gate_up, down = plain.parameters()
    x, dy = (torch.randn(size.tokens, size.hidden, dtype=down.dtype, device=device) for _ in "xy")
    weights = torch.rand(index.shape, dtype=down.dtype, device=device)
    leaves = (x.requires_grad_(), weights.requires_grad_(), gate_up, down)
    splits = index.flatten().bincount(minlength=size.experts)
    ends = splits.cumsum(0).int()

    def step(layer: Callable[..., Any], *args: Any, allowed: float = 0) -> Callable[[], Any]:
        def call() -> Any:
            y = layer(*args)
            return allowed, y, *(() if forward else torch.autograd.grad(y, leaves, dy))

        return call

    def ours(name: str | None) -> Callable[[], Any]:
        layer = kind(*form, recipe=NAMED[name] if name else None)
        layer.fc1.weight, layer.fc2.weight = gate_up, down
        allowed = _FP8_ERROR if name else 0
        return step(layer, x, index if size.choices else splits, weights, allowed=allowed)

    def pytorch(wrap: Callable[..., Any] = lambda function: function) -> Callable[[], Any]:
        if size.choices:
            return step(wrap(_routed_experts), x, index, weights, gate_up, down)
        return step(wrap(_sorted_experts), x, ends, weights, gate_up, down)

    def liger() -> Callable[[], Any]:
        for kernel in vars(peer("liger_kernel.ops.fused_moe_kernels")).values():
            if isinstance(kernel, peer("triton.runtime").Autotuner):
                kernel.cache.clear()  # Its choice would carry over to other counts of tokens.
        function = peer("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
        return step(function.apply, x, gate_up, down, index.int(), weights)

    def error(result: Any) -> float:
        pairs = zip(result[1:], pytorch()()[1:], strict=True)
        errors = [(a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32) for a, b in pairs]
        return float((torch.stack(errors).detach().max() - result[0]).clamp(min=0))

    contenders: dict[str, Contender] = {OURS: partial(ours, None)}
    contenders |= {f"{OURS} {name}": partial(ours, name) for name in _RECIPES}
    contenders["transformers"] = lambda: step(_transformers(size, gate_up, down), x, index, weights)
    if device.type == "cuda":
        contenders |= {"compile": partial(pytorch, compiled), "Liger": liger}
    return Work(contenders, error)
