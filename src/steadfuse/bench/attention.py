"""Attention cases. All are causal, in bfloat16, and time forward and backward through autograd.

SDPA and the flash kernels have no sink. In a case with one they run without it, as a lower bound.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, relative_error
from steadfuse.ops.attention.ops import attention

_CHECKED = 256  # The last tokens, whose gradients depend on no earlier query
_DOCUMENTS = (4096, 3000, 512, 2200, 1024, 77, 1500, 3975)
_BATCHES = 200


class Problem(NamedTuple):
    batch: int
    tokens: int
    heads: tuple[int, int]
    d: tuple[int, int]
    window: int = 0  # The keys that a query sees, with its own
    sink: bool = False
    documents: tuple[int, ...] = ()

    def label(self) -> str:
        kind = "packed" if self.documents else f"window {self.window}" if self.window else "causal"
        heads, d = ("/".join(map(str, dict.fromkeys(pair))) for pair in (self.heads, self.d))
        return f"{kind}{' sink' * self.sink} b{self.batch} s{self.tokens} h{heads} d{d}"

    def flops(self) -> int:
        """Two products forward and five backward, for each visible score."""
        seen = [(n, min(n, self.window or n)) for n in self.documents or [self.tokens]]
        scores = sum(n * w - w * (w - 1) // 2 for n, w in seen)
        return 2 * self.batch * self.heads[0] * scores * (4 * self.d[0] + 3 * self.d[1])

    def bytes(self) -> int:
        """Each of q, k, v and the output passes three times, counting its gradient."""
        return 2 * 3 * self.batch * self.tokens * sum(self.heads) * sum(self.d)

    def inputs(self, device: torch.device) -> list[Tensor]:
        """q, k, v and the incoming gradient, as bshd."""
        (heads, kv_heads), (d_qk, d_v) = self.heads, self.d
        sizes = [(heads, d_qk), (kv_heads, d_qk), (kv_heads, d_v), (heads, d_v)]
        shapes = [(self.batch, self.tokens, *size) for size in sizes]
        return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def _problems(device: torch.device) -> Iterator[Problem]:
    if device.type != "cuda":
        yield Problem(1, 64, (4, 2), (32, 32), window=16, sink=True)
        yield Problem(1, 64, (2, 2), (32, 32), documents=(24, 40))
        return
    gpt_oss, llama = Problem(2, 4096, (64, 8), (64, 64)), Problem(2, 4096, (32, 8), (128, 128))
    yield gpt_oss._replace(window=128, sink=True)
    yield gpt_oss._replace(sink=True)
    yield llama._replace(batch=1, tokens=sum(_DOCUMENTS), documents=_DOCUMENTS)
    for d, power in itertools.product((64, 128), range(9, 16)):
        yield Problem(max(1, 16384 >> power), 1 << power, (2048 // d,) * 2, (d, d))
    yield from (Problem(1, n, (16, 16), (64, 64)) for n in (512, 2048, 4096))
    yield llama
    yield llama._replace(tokens=3900)
    yield llama._replace(window=1024)
    yield gpt_oss._replace(tokens=3900)
    yield Problem(1, 3900, (8, 1), (64, 64))
    yield Problem(1, 3900, (32, 32), (192, 128))
    yield Problem(2, 3900, (16, 8), (256, 256))
    yield llama._replace(batch=1, tokens=16640, documents=(40, 220) * 64)


def cases(device: torch.device) -> Iterator[Case]:
    for problem in _problems(device):
        yield Case(
            problem.label(), partial(_work, problem, device), problem.bytes(), problem.flops()
        )
    if device.type == "cuda":
        longest = Problem(2, 1024 + 16 * _BATCHES, (32, 8), (128, 128))
        yield Case(f"{_BATCHES} new lengths", partial(_new_lengths, longest, device))


def _step(function: Callable[..., Tensor], tensors: Sequence[Tensor], dout: Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, dout)


def _error(problem: Problem, tensors: Sequence[Tensor], sink: Tensor, result: Any) -> float:
    """Of the last tokens' gradients in the last sequence. With the sink's, there was a sink."""
    length = problem.documents[-1] if problem.documents else problem.tokens
    last = min(_CHECKED, length)
    q, k, v, dout = (x[-1:, -length:].float() for x in tensors)
    function = partial(_ours(problem._replace(documents=()), q.device), backend="reference")
    inputs = [q[:, -last:], k, v, sink][: len(result)]
    expected = _step(function, inputs, dout[:, -last:])()
    pairs = zip(result[:3], expected, strict=False)
    errors = [relative_error(x.flatten(0, -3)[-last:], y[0, -last:]) for x, y in pairs]
    return float(torch.tensor(errors).max())


def _starts(problem: Problem, device: torch.device) -> Tensor:
    sums = [0, *itertools.accumulate(problem.documents)]
    return torch.tensor(sums, dtype=torch.int32, device=device)


def _ours(problem: Problem, device: torch.device) -> Callable[..., Any]:
    options: dict[str, Any] = {"causal": True, "window": (problem.window - 1, 0)}
    if problem.documents:
        options |= {"layout": "thd", "cu_seqlens_q": _starts(problem, device)}
    return lambda q, k, v, sink=None, backend=None: attention(
        q, k, v, sink=sink, backend=backend, **options
    )


def _cudnn_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0]


def _flash_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]


def _sdpa(backend: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
    """A backend is called as SDPA calls it: `sdpa_kernel` would add host time to the peer."""
    return backend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def _flash(problem: Problem, device: torch.device) -> Callable[..., Tensor]:
    starts = _starts(problem, device) if problem.documents else None
    longest = max(problem.documents, default=problem.tokens)
    settings = (starts, starts, longest, longest, 0.0, True, False)
    window = {"window_size_left": problem.window - 1, "window_size_right": 0}
    return lambda *qkv: torch.ops.aten._flash_attention_forward(*qkv, *settings, **window)[0]


def _flex(problem: Problem, device: torch.device) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    window, n = problem.window or problem.tokens, problem.tokens
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), 1, 1, n, n, device)

    def function(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        qkv = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        results: Any = flex_attention(*qkv, block_mask=blocks, enable_gqa=True, return_lse=True)
        out, lse = results
        share = torch.sigmoid(lse - sink[:, None])[..., None]
        return (out * share).to(out.dtype).transpose(1, 2)  # type: ignore[no-any-return]

    return compiled(function)


def _work(problem: Problem, device: torch.device) -> Work:
    tensors = problem.inputs(device)
    *qkv, dout = (x[0] if problem.documents else x for x in tensors)
    sink = torch.randn(problem.heads[0], device=device) + 3
    leaves = [*qkv, sink] if problem.sink else qkv
    ours = _ours(problem, device)
    contenders: dict[str, Contender] = {OURS: lambda: _step(ours, leaves, dout)}
    if device.type == "cuda":
        forced = partial(ours, backend="triton")
        contenders[f"{OURS} Triton"] = lambda: _step(forced, leaves, dout)
        if problem.window or problem.documents:
            contenders["flash"] = lambda: _step(_flash(problem, device), qkv, dout)
        else:
            for name, backend in {"cuDNN": _cudnn_sdpa, "flash": _flash_sdpa}.items():
                contenders[name] = partial(_step, partial(_sdpa, backend), qkv, dout)
        if problem.sink:
            contenders["Flex"] = lambda: _step(_flex(problem, device), leaves, dout)
    return Work(contenders, partial(_error, problem, tensors, sink))


def _new_lengths(problem: Problem, device: torch.device) -> Work:
    """Each call takes lengths 16 apart, all one shorter than in the call before."""
    tensors = problem.inputs(device)

    def batches(function: Callable[..., Tensor]) -> Callable[[], Any]:
        longest = itertools.count(problem.tokens, -1)

        def call() -> Any:
            stop = next(longest)
            for length in range(stop - 16 * (_BATCHES - 1), stop + 1, 16):
                *qkv, dout = (x[:, :length] for x in tensors)
                gradients = _step(function, qkv, dout)()
            return gradients

        return call

    contenders: dict[str, Contender] = {
        OURS: partial(batches, _ours(problem, device)),
        "flash": partial(batches, partial(_sdpa, _flash_sdpa)),
    }
    return Work(contenders, partial(_error, problem, tensors, torch.empty(0)))
