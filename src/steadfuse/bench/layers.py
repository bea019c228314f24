"""The rest of a layer in bfloat16: norms, rotary embeddings, SwiGLU and the loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, peer, relative_error
from steadfuse.ops.cross_entropy.ops import linear_cross_entropy
from steadfuse.ops.norm.ops import layer_norm, rms_norm
from steadfuse.ops.quant.recipes import CurrentScaling
from steadfuse.ops.rope.ops import rope
from steadfuse.ops.swiglu.ops import swiglu

_EPS = 1e-5


class Subject(NamedTuple):
    """Three functions of the same tensors, the first `trained` of which get a gradient."""

    make: Callable[[], list[Tensor]]
    trained: int
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    liger: Callable[..., Any] | None


def _liger(module: str, function: str, *args: Any) -> Any:
    return getattr(peer(f"liger_kernel.ops.{module}"), f"Liger{function}Function").apply(*args)


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def _plain_rms(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, _EPS)


def _plain_quantized(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = _plain_rms(x.float(), weight.float())
    scale = y.abs().max() / 448
    return (y / scale).to(torch.float8_e4m3fn), scale


def _norms(rows: int, n: int, device: torch.device) -> dict[str, Subject]:
    x, w = (rows, n), (n,)
    return {
        "rms_norm": Subject(
            partial(_random, device, x, w),
            2,
            rms_norm,
            _plain_rms,
            lambda x, w: _liger("rms_norm", "RMSNorm", x, w, _EPS),
        ),
        "layer_norm": Subject(
            partial(_random, device, x, w, w),
            3,
            layer_norm,
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            lambda x, w, b: _liger("layer_norm", "LayerNorm", x, w, b, _EPS),
        ),
        "rms_norm residual": Subject(
            partial(_random, device, x, x, w),
            3,
            lambda x, r, w: rms_norm(x, w, residual=r),
            lambda x, r, w: (_plain_rms(total := x + r, w), total),
            lambda x, r, w: _liger("fused_add_rms_norm", "FusedAddRMSNorm", x, r, w, _EPS),
        ),
        "rms_norm to FP8": Subject(
            partial(_random, device, x, w),
            0,
            lambda x, w: rms_norm(x, w, recipe=CurrentScaling()).usages[:2],
            _plain_quantized,
            None,
        ),
    }


def _rope(
    tokens: int, heads: tuple[int, int], d: int, packed: bool, device: torch.device
) -> Subject:
    starts = torch.tensor([0, tokens // 7, tokens // 2, tokens], device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in starts.diff().tolist()])
    batch, lead = 2, (tokens,) if packed else (2, tokens // 2)
    (angles,) = _random(device, (tokens if packed else tokens // batch, d // 2))
    cos, sin = angles.cos(), angles.sin()
    doubled = [table.repeat(1, 2)[None] for table in (cos, sin)]
    form: dict[str, Any] = dict(layout="thd", cu_seqlens=starts) if packed else {}

    def plain(x: Tensor) -> Tensor:
        c, s = ((table[positions] if packed else table)[:, None] for table in (cos, sin))
        a, b = x.chunk(2, -1)
        return torch.cat([a * c - b * s, b * c + a * s], -1)

    def liger(q: Tensor, k: Tensor) -> Any:
        turned = _liger("rope", "Rope", q.transpose(1, 2), k.transpose(1, 2), *doubled)
        return tuple(x.transpose(1, 2) for x in turned)

    return Subject(
        partial(_random, device, *((*lead, h, d) for h in heads)),
        2,
        lambda q, k: (rope(q, cos, sin, **form), rope(k, cos, sin, **form)),
        lambda q, k: (plain(q), plain(k)),
        None if packed else liger,
    )


def _swiglu(shape: tuple[int, int], device: torch.device) -> Subject:
    make, liger = partial(_random, device, shape, shape), partial(_liger, "swiglu", "SiLUMul")
    return Subject(make, 2, swiglu, lambda gate, up: functional.silu(gate) * up, liger)


def _loss(tokens: int, n: int, classes: int, device: torch.device) -> Subject:
    def make() -> list[Tensor]:
        x, weight = _random(device, (tokens, n), (classes, n))
        return [x, weight / math.sqrt(n), torch.randint(classes, (tokens,), device=device)]

    return Subject(
        make,
        2,
        linear_cross_entropy,
        lambda x, w, target: functional.cross_entropy((x @ w.T).float(), target),
        lambda *args: _liger("fused_linear_cross_entropy", "FusedLinearCrossEntropy", *args)[0],
    )


def cases(device: torch.device) -> Iterator[Case]:
    def passes(name: str, make: Callable[[], Subject], forward: int, backward: int) -> Any:
        """The numbers are the bytes of each pass."""
        yield Case(f"{name} forward", partial(_work, make, False, device), forward)
        if backward:
            yield Case(f"{name} both", partial(_work, make, True, device), forward + backward)

    on_gpu = device.type == "cuda"
    sizes = [(32768, 4096), (1048576, 128), (40001, 2880), (8192, 12288), (512, 1024)]
    for i, (rows, n) in enumerate(sizes if on_gpu else [(16, 32)]):
        moved = {"rms_norm": (4, 6), "layer_norm": (4, 6)}
        moved |= {} if i else {"rms_norm residual": (8, 8), "rms_norm to FP8": (5, 0)}
        for name, (forward, backward) in moved.items():
            make = partial(_norms(rows, n, device).__getitem__, name)
            yield from passes(f"{name} {rows} x {n}", make, forward * rows * n, backward * rows * n)
    ropes = [(32768, (32, 8), 128, False), (32768, (64, 8), 64, False), (32768, (32, 8), 128, True)]
    for tokens, heads, d, packed in ropes if on_gpu else [(16, (2, 1), 16, False)]:
        name, size = f"rope T{tokens} h{heads[0]}/{heads[1]} d{d}", 4 * tokens * sum(heads) * d
        turning = partial(_rope, tokens, heads, d, packed, device)
        yield from passes(name + " thd" * packed, turning, size, size)
    for rows, n in [(8192, 14336), (30001, 2880)] if on_gpu else [(24, 32)]:
        gating = partial(_swiglu, (rows, n), device)
        yield from passes(f"swiglu {rows} x {n}", gating, 6 * rows * n, 10 * rows * n)
    losses = [(8192, 2048, 128256), (16384, 4096, 32000), (12001, 768, 50257)]
    for shape in losses if on_gpu else [(24, 32, 50)]:
        work = partial(_work, partial(_loss, *shape, device), True, device)
        name = "linear_cross_entropy T{} H{} V{}".format(*shape)
        yield Case(name, work, flops=6 * math.prod(shape))


def _work(make: Callable[[], Subject], backward: bool, device: torch.device) -> Work:
    subject = make()
    inputs = subject.make()

    def outputs(function: Callable[..., Any], tensors: list[Tensor]) -> tuple[Tensor, ...]:
        result = function(*tensors)
        return result if isinstance(result, tuple) else (result,)

    results = outputs(subject.plain, inputs) if backward else ()
    incoming = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in results]

    def bound(function: Callable[..., Any]) -> Callable[[], Any]:
        """To copies, since Liger overwrites inputs and incoming gradients."""
        tensors, gradients = ([x.clone() for x in xs] for xs in (inputs, incoming))
        leaves = [x.requires_grad_() for x in tensors[: subject.trained]] if backward else []

        def call() -> Any:
            with torch.set_grad_enabled(backward):
                ys = outputs(function, tensors)
            return (*ys, *torch.autograd.grad(ys, leaves, gradients)) if backward else ys

        return call

    def error(result: Any) -> float:
        pairs = zip(result, bound(subject.plain)(), strict=True)
        return max(relative_error(got.float(), wanted.detach().float()) for got, wanted in pairs)

    contenders: dict[str, Contender] = {OURS: partial(bound, subject.ours)}
    contenders["torch"] = partial(bound, subject.plain)
    if device.type == "cuda":
        contenders["compile"] = lambda: bound(compiled(subject.plain))
        if subject.liger is not None:
            contenders["Liger"] = partial(bound, subject.liger)
    return Work(contenders, error)
