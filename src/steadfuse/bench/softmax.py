"""Softmax cases: the eight ops, then `sf.softmax` with autograd on less usual inputs.

The scale is 1, so that peers which take none need no pass of their own for it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, peer, relative_error
from steadfuse.ops.softmax import reference
from steadfuse.ops.softmax.ops import softmax
from steadfuse.ops.softmax.triangle import BOTTOM_RIGHT, NONE

# (matrices, row length): each is many times the L2 cache. 5200 and 9000 part-fill their tiles.
_SIZES = {
    "cuda": [
        (2048, 128),
        (256, 512),
        (256, 1024),
        (64, 1500),
        (64, 2048),
        (16, 4096),
        (16, 4097),
        (8, 5200),
        (4, 8192),
        (4, 9000),
        (1, 16384),
    ],
    "cpu": [(4, 64)],
}
_OPS = {
    "plain": "scaled_softmax",
    "masked": "scaled_masked_softmax",
    "triangular": "scaled_upper_triang_masked_softmax",
    "aligned": "scaled_aligned_causal_masked_softmax",
}


class Problem(NamedTuple):
    shape: tuple[int, ...]
    causal: bool = False
    mask_shape: tuple[int, ...] | None = None
    sink: bool = False
    transposed: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def triangle(self) -> int:
        return BOTTOM_RIGHT if self.causal else NONE

    def bytes(self, passes: int) -> int:
        """For a forward (1), a backward (2) or both (3): that many reads of what is visible."""
        whole = math.prod(self.shape) * self.dtype.itemsize
        visible = 1 - (self.shape[-2] - 1) / (2 * self.shape[-1]) if self.causal else 1
        mask = math.prod(self.mask_shape) if self.mask_shape and passes != 2 else 0
        return round(whole * (passes * visible + (2 if passes == 3 else 1))) + mask

    def label(self) -> str:
        dtype = "" if self.dtype == torch.bfloat16 else str(self.dtype).replace("torch.", " ")
        return "x".join(map(str, self.shape)) + dtype

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scores, an incoming gradient and the mask."""
        x, dy = (torch.randn(self.shape, dtype=self.dtype, device=device) for _ in range(2))
        mask = torch.rand(self.mask_shape, device=device) < 0.25 if self.mask_shape else None
        return x.mT.contiguous().mT if self.transposed else x, dy, mask


def cases(device: torch.device) -> Iterator[Case]:
    for kind in _OPS:
        for direction, work, passes in (("forward", _forward, 1), ("backward", _backward, 2)):
            for count, n in _SIZES[device.type]:
                problem = {
                    "plain": Problem((1, count, n, n)),
                    "masked": Problem((1, count, n, n), mask_shape=(1, 1, n, n)),
                    "triangular": Problem((count, n, n), causal=True),
                    "aligned": Problem((1, 2 * count, n // 2, n), causal=True),
                }[kind]
                name = f"{kind} {direction} {problem.label()}"
                yield Case(name, partial(work, kind, problem, device), problem.bytes(passes))

    for kind, problem in _training_problems(device):
        name = f"sf.softmax {kind} {problem.label()}"
        yield Case(name, partial(_training, problem, device), problem.bytes(3))


def _training_problems(device: torch.device) -> list[tuple[str, Problem]]:
    if device.type != "cuda":
        return [("sink", Problem((2, 2, 64, 64), causal=True, sink=True))]
    usual = (4, 16, 2048, 2048)
    return [
        ("causal", Problem((8, 12, 256, 256), causal=True)),
        ("causal", Problem(usual, causal=True)),
        ("causal", Problem((1, 16, 4096, 4096), causal=True)),
        ("causal", Problem(usual, causal=True, dtype=torch.float16)),
        ("causal", Problem((2, 16, 2048, 2048), causal=True, dtype=torch.float32)),
        ("causal padded", Problem(usual, causal=True, mask_shape=(4, 1, 1, 2048))),
        ("causal sink", Problem(usual, causal=True, sink=True)),
        ("padded", Problem((128, 12, 197, 197), mask_shape=(128, 1, 1, 197))),
        ("transposed", Problem(usual, transposed=True)),
        ("plain", Problem((16384, 16, 8, 49))),
        ("plain", Problem((4096, 50257))),
        ("plain", Problem((2048, 131072))),
        ("plain", Problem((128, 1000000))),
    ]


def _plain(x: Tensor, hidden: Tensor | None, sink: Tensor | None = None) -> Tensor:
    """What a PyTorch user would write."""
    if hidden is not None:
        x = x.masked_fill(hidden, -torch.inf)
    if sink is None:
        return x.softmax(-1)
    column = sink.to(x.dtype)[:, None, None].expand(*x.shape[:-1], 1)
    return torch.cat([x, column], -1).softmax(-1)[..., :-1]


def _future(x: Tensor) -> Tensor:
    n_queries, n_keys = x.shape[-2:]
    keys = torch.arange(n_keys, device=x.device)
    return keys > keys[n_keys - n_queries :, None]


def _torch_peers(problem: Problem, x: Tensor, mask: Tensor | None) -> dict[str, Callable[[], Any]]:
    """Makers of functions of (x, sink). Eager's triangle is ready-made, and compile fuses its."""

    def hidden(x: Tensor) -> Tensor | None:
        if not problem.causal:
            return mask
        return _future(x) if mask is None else _future(x) | mask

    ready = hidden(x)
    peers: dict[str, Callable[[], Any]] = {
        "torch": lambda: lambda x, sink=None: _plain(x, ready, sink),
        "compile": lambda: compiled(lambda x, sink=None: _plain(x, hidden(x), sink)),
    }
    if ready is None and x.is_cuda:
        peers["Liger"] = lambda: _liger().apply
    return peers


def _liger() -> Any:
    return peer("liger_kernel.ops.softmax").LigerSoftmaxFunction


def _apex(kind: str, problem: Problem) -> Any:
    module = peer(f"{_OPS[kind]}_cuda")
    if problem.shape[-1] % 4:  # It does not check, and the fault ends all GPU work in the process.
        raise ValueError("not run: apex reads misaligned memory unless 4 divides the row length")
    return module


def _bound(make: Callable[[], Any], *args: Any) -> Contender:
    return lambda: partial(make(), *args)


def _forward(kind: str, problem: Problem, device: torch.device) -> Work:
    x, _, mask = problem.inputs(device)
    args = (x, 1.0) if mask is None else (x, mask, 1.0)
    contenders = {
        OURS: _bound(lambda: getattr(torch.ops.steadfuse, f"{_OPS[kind]}_forward"), *args)
    }
    if kind != "aligned":
        contenders["apex"] = _bound(lambda: _apex(kind, problem).forward, *args)
    contenders |= {name: _bound(make, x) for name, make in _torch_peers(problem, x, mask).items()}
    expected = reference.forward(x, 1.0, problem.triangle, mask)
    return Work(contenders, partial(relative_error, expected=expected))


def _backward(kind: str, problem: Problem, device: torch.device) -> Work:
    x, dy, mask = problem.inputs(device)
    y = softmax(x, mask=mask, causal=problem.causal)

    def formula(dy: Tensor, y: Tensor) -> Tensor:
        if problem.causal:
            dy, y = dy.masked_fill(_future(y), 0), y.masked_fill(_future(y), 0)
        return torch._softmax_backward_data(dy, y, -1, y.dtype)

    def liger() -> Callable[[], Tensor]:
        out = _liger().apply(x.requires_grad_())
        return lambda: torch.autograd.grad(out, x, dy, retain_graph=True)[0]

    ours = getattr(torch.ops.steadfuse, f"{_OPS[kind]}_backward")
    contenders: dict[str, Contender] = {OURS: lambda: partial(ours, dy, y, 1.0)}
    if kind != "aligned":  # apex overwrites the gradient, so it gets its own.
        contenders["apex"] = lambda: partial(_apex(kind, problem).backward, dy.clone(), y, 1.0)
    contenders["torch"] = lambda: partial(torch._softmax_backward_data, dy, y, -1, y.dtype)
    contenders["compile"] = lambda: partial(compiled(formula), dy, y)
    if kind == "plain" and x.is_cuda:
        contenders["Liger"] = liger
    expected = reference.backward(dy, y, 1.0, problem.triangle)
    return Work(contenders, partial(relative_error, expected=expected))


def _training(problem: Problem, device: torch.device) -> Work:
    """Forward and backward, through autograd. The results are the gradients."""
    x, dy, mask = problem.inputs(device)
    leaves = [x, torch.randn(x.shape[1], device=device)] if problem.sink else [x]
    if problem.sink:
        y, sink_prob = reference.sink_forward(x, 1.0, problem.triangle, mask, leaves[1])
        expected = [*reference.sink_backward(dy, y, 1.0, problem.triangle, sink_prob)]
    else:
        y = reference.forward(x, 1.0, problem.triangle, mask)
        expected = [reference.backward(dy, y, 1.0, problem.triangle)]
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]

    def error(gradients: Sequence[Tensor]) -> float:
        pairs = zip(gradients, expected, strict=True)
        return float(torch.tensor([relative_error(*pair) for pair in pairs]).max())

    def step(function: Callable[..., Tensor]) -> Sequence[Tensor]:
        return torch.autograd.grad(function(*leaves), leaves, dy)

    def ours(x: Tensor, sink: Tensor | None = None) -> Tensor:
        return softmax(x, mask=mask, causal=problem.causal, sink=sink)

    def apex() -> Callable[[], Sequence[Tensor]]:
        module = _apex("triangular", problem)
        scores, own = x.flatten(0, 1), dy.flatten(0, 1).clone()
        return lambda: [module.backward(own, module.forward(scores, 1.0), 1.0)]

    def trained(make: Callable[[], Any]) -> Contender:
        return lambda: partial(step, make())

    contenders = {OURS: trained(lambda: ours)}
    if problem.causal and mask is None and not problem.sink:
        contenders["apex"] = apex
    contenders |= {name: trained(make) for name, make in _torch_peers(problem, x, mask).items()}
    return Work(contenders, error)
