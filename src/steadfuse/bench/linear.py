"""A linear layer's forward and backward pass, with every cast, from and to bfloat16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, peer, relative_error
from steadfuse.nn import Linear
from steadfuse.ops.quant.recipes import NAMED

_FP8_ERROR = 0.09  # Of a product of an E5M2 and an E4M3 matrix, each rounded as it must be


def cases(device: torch.device) -> Iterator[Case]:
    """Tokens, inputs and outputs"""
    sizes = [(16384, 4096, 14336), (15001, 2880, 5760), (16384, 2048, 2048)]
    sizes += [(m, 4096, 14336) for m in (4096, 1024, 256)]
    sizes += [(m, 4096, 4096) for m in (8192, 4096, 2048)] + [(16384, 1024, 1024), (256, 256, 256)]
    sizes = sizes if device.type == "cuda" else [(40, 48, 64)]
    for (m, k, n), bias in [(sizes[0], True), *((size, False) for size in sizes)]:
        work = partial(_work, (m, k, n), bias, (m, k, n) == sizes[0] and not bias, device)
        yield Case(f"{m} x {k} x {n}{' bias' * bias}", work, flops=6 * m * k * n)


def _work(size: tuple[int, int, int], bias: bool, with_torchao: bool, device: torch.device) -> Work:
    m, k, n = size
    x, dy = (torch.randn(m, cols, dtype=torch.bfloat16, device=device) for cols in (k, n))
    x.requires_grad_()
    plain = torch.nn.Linear(k, n, bias, device, torch.bfloat16)

    def step(layer: Callable[[Tensor], Tensor]) -> Callable[[], Any]:
        def call() -> Any:
            y = layer(x)
            return y, *torch.autograd.grad(y, (x, *plain.parameters()), dy)

        return call

    def ours(name: str) -> Callable[[], Any]:
        layer = Linear(k, n, bias, device, torch.bfloat16, recipe=NAMED[name])
        layer.weight, layer.bias = plain.weight, plain.bias
        return step(layer)

    def torchao() -> Callable[[], Any]:
        model = peer("torchao.float8").convert_to_float8_training(torch.nn.Sequential(plain))
        return step(compiled(model))

    def error(result: Any) -> float:
        pairs = zip(result, step(plain)(), strict=True)
        errors = [relative_error(got.float(), expected.detach().float()) for got, expected in pairs]
        return float((torch.tensor(errors).max() - _FP8_ERROR).clamp(min=0))

    contenders: dict[str, Contender] = {OURS: partial(ours, "current")}
    contenders |= {f"{OURS} {name}": partial(ours, name) for name in NAMED if name != "current"}
    contenders["torch"] = partial(step, plain)
    if with_torchao and device.type == "cuda":
        contenders["torchao"] = torchao
    return Work(contenders, error)
