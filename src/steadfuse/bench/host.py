"""Host time: calls so small that the GPU waits for the CPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, peer, relative_error
from steadfuse.ops.softmax.ops import softmax
from steadfuse.runtime.platform import gpu_of
from steadfuse.runtime.registry import OPS

_SHAPE = (1, 4, 64, 64)
_row_counts = itertools.count(257)  # For the whole process, so that none is ever seen twice


def cases(device: torch.device) -> Iterator[Case]:
    op = torch.ops.steadfuse._softmax.eager
    yield Case("dispatched op", partial(_dispatched, device, op))
    yield Case("dispatched op, as sf.softmax calls it", partial(_dispatched, device, op.op))
    yield Case("public op", partial(_public, device))
    yield Case("sf.softmax", partial(_function, device, False))
    yield Case("sf.softmax with grad", partial(_function, device, True))
    yield Case("sf.softmax, new shape", partial(_new_shapes, device))


def _scores(device: torch.device, grad: bool = False) -> Tensor:
    return torch.randn(_SHAPE, dtype=torch.bfloat16, device=device, requires_grad=grad)


def _work(x: Tensor, contenders: dict[str, Contender]) -> Work:
    contenders["torch"] = lambda: partial(torch.softmax, x, -1)
    return Work(contenders, partial(relative_error, expected=x.detach().float().softmax(-1)))


def _dispatched(device: torch.device, op: Callable[..., Tensor]) -> Work:
    x = _scores(device)
    return _work(x, {OURS: lambda: partial(op, x, 1.0)})


def _public(device: torch.device) -> Work:
    x = _scores(device)
    return _work(
        x,
        {
            OURS: lambda: partial(torch.ops.steadfuse.scaled_softmax_forward, x, 1.0),
            "apex": lambda: partial(peer("scaled_softmax_cuda").forward, x, 1.0),
        },
    )


def _function(device: torch.device, grad: bool) -> Work:
    x = _scores(device, grad)
    contenders: dict[str, Contender] = {OURS: lambda: partial(softmax, x)}
    contenders["compile"] = lambda: partial(compiled(lambda x: x.softmax(-1)), x)
    if x.is_cuda:
        contenders["Liger"] = lambda: partial(
            peer("liger_kernel.ops.softmax").LigerSoftmaxFunction.apply, x
        )
        contenders["custom_op"] = lambda: partial(_custom_op(x.device), x, 1.0)
    return _work(x, contenders)


@functools.cache
def _custom_op(device: torch.device) -> Callable[..., Tensor]:
    """Our kernel, wrapped as PyTorch's tutorial does it. Its arguments are worked out once."""
    planner = OPS.planners["_softmax"]
    described = planner.signature.describe((_scores(device), 1.0, 0, None))
    ((kernel, grid, args, options),) = planner.plan(described, gpu_of).launches
    fixed, at = dict(options), kernel.arg_names.index("scale")
    before, after = args[2:at], args[at + 1 :]

    @torch.library.custom_op("steadfuse_bench::softmax", mutates_args=())
    def op(x: Tensor, scale: float) -> Tensor:
        y = torch.empty_like(x)
        kernel[grid](y, x, *before, scale, *after, **fixed)
        return y

    def save(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.scale = inputs[1]

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return torch.ops.steadfuse.scaled_softmax_backward(dy, *ctx.saved_tensors, ctx.scale), None

    op.register_autograd(backward, setup_context=save)
    return op


def _new_shapes(device: torch.device) -> Work:
    """Each call has a row count of its own, so each is planned. Slicing the input is timed too."""
    x = torch.randn(2**16, 64, dtype=torch.bfloat16, device=device)
    expected = x.float().softmax(-1)
    return Work(
        {OURS: lambda: lambda: softmax(x[: next(_row_counts)])},
        lambda y: relative_error(y, expected[: len(y)]),
    )
