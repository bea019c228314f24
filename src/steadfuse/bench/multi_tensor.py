"""The ops on lists: each on a large model's tensors, then some on less usual lists."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse import multi_tensor as mt
from steadfuse.bench import models
from steadfuse.bench.case import OURS, Case, Contender, Work, peer, relative_error

Lists = list[list[Tensor]]
Binder = Callable[[Lists], Callable[[], Any]]

# Large, so that a wrong step shows in the parameters.
_STEP: dict[str, Any] = {"lr": 0.5, "weight_decay": 0.25}
_LR, _DECAY = _STEP.values()


class Op(NamedTuple):
    name: str
    # For each list, how often it crosses the bus: a digit in the parameters' dtype, or a letter
    # from a in fp32. Those are state, and not negative.
    traffic: str
    ours: Binder
    apex: Binder | None = None
    foreach: Binder | None = None
    apex_takes_bf16: bool = False


def _ours(function: Callable[..., Any], *args: Any, **keywords: Any) -> Binder:
    return lambda lists: partial(function, *lists, *args, **keywords)


def _apex(name: str, *args: Any) -> Binder:
    """An argument that is a function is called with the first list."""

    def bind(lists: Lists) -> Callable[[], Any]:
        flag = torch.zeros(1, dtype=torch.int32, device=lists[0][0].device)
        given = [arg(lists[0]) if callable(arg) else arg for arg in args]
        return partial(getattr(peer("amp_C"), f"multi_tensor_{name}"), 65536, flag, lists, *given)

    return bind


def _one(tensors: list[Tensor]) -> Tensor:
    return torch.ones(1, device=tensors[0].device)


def _ones(tensors: list[Tensor]) -> Tensor:
    return torch.ones(len(tensors), device=tensors[0].device)


def _flagged(function: Callable[..., Any], *args: Any) -> Binder:
    """apex's always checks for overflow, so ours does too."""
    return lambda lists: partial(function, *lists, *args, overflow=_one(lists[0]).int() * 0)


def _torch_adam(lists: Lists) -> Callable[[], Any]:
    grads, params, *moments = lists
    counts = list((2 * _ones(grads)).unbind())
    settings = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, **_STEP)
    return partial(torch._fused_adamw_, params, grads, *moments, [], counts, **settings)


def _torch_sgd(lists: Lists) -> Callable[[], Any]:
    grads, params, buffers = lists
    modes = dict(nesterov=False, maximize=False, is_first_step=False)
    settings = dict(momentum=0.9, dampening=0.0, **modes, **_STEP)
    return partial(torch._fused_sgd_, params, grads, buffers, **settings)


_OPS = [
    Op("scale", "11", _flagged(mt.scale, 0.5), _apex("scale", 0.5), None, True),
    Op(
        "axpby",
        "111",
        lambda lists: _flagged(mt.axpby, 0.5, 2.0)([lists[0], lists[2], lists[1]]),
        lambda lists: _apex("axpby", 0.5, 2.0, -1)([lists[0], lists[2], lists[1]]),
    ),
    Op(
        "l2norm",
        "1",
        _flagged(mt.l2norm),
        _apex("l2norm", False),
        lambda lists: partial(torch.nn.utils.get_total_norm, lists[0]),
        True,
    ),
    Op(
        "unscale_l2norm",
        "1",
        lambda lists: _flagged(mt.unscale_l2norm, _one(lists[0]))(lists),
        _apex("unscale_l2norm", _one, False),
        None,
        True,
    ),
    Op("l2norm_scale", "11", _flagged(mt.l2norm_scale, 0.5), _apex("l2norm_scale", 0.5, False)),
    Op(
        "adam",
        "12bb",
        _ours(mt.adam, step=2, **_STEP),
        _apex("adam", _LR, 0.9, 0.999, 1e-8, 2, 1, 1, _DECAY),
        _torch_adam,
        True,
    ),
    Op(
        "sgd",
        "12b",
        _ours(mt.sgd, momentum=0.9, **_STEP),
        _apex("sgd", _DECAY, 0.9, 0.0, _LR, False, False, False, 1.0),
        _torch_sgd,
    ),
    Op(
        "lamb",
        "13cc",  # The trust ratio needs all of a tensor's update before any of it is applied.
        _ours(mt.lamb, step=2, max_grad_norm=None, **_STEP),
        _apex("lamb", _LR, 0.9, 0.999, 1e-6, 2, 1, _DECAY, 1, 1, _one, 1.0, False),
    ),
    Op("adagrad", "12b", _ours(mt.adagrad, **_STEP), _apex("adagrad", _LR, 1e-10, 0, _DECAY)),
    Op(
        "novograd",
        "22b",
        lambda lists: _ours(mt.novograd, _ones(lists[0]), step=2, **_STEP)(lists),
        _apex("novograd", _ones, _LR, 0.9, 0.999, 1e-8, 2, 1, _DECAY, 1, 1, 2),
    ),
]

_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda t: t,
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "transposed": lambda t: t.t().contiguous().t(),
}


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    large: models.Shapes = models.gpt2(24, 1024) if on_gpu else [(64, 64), (64,)]
    odd: models.Shapes = [(1001 + 2 * i, 1531) for i in range(160)] if on_gpu else [(7, 9)]
    dtypes = (torch.float32, torch.bfloat16)
    problems = [(op, "", large, dtype, "") for op in _OPS for dtype in dtypes]
    for op in (op for op in _OPS if op.name in ("scale", "l2norm", "adam")):
        problems.append((op, "odd sizes", odd, torch.float32, ""))
        problems += [(op, "unaligned x", large, dtype, "unaligned") for dtype in dtypes]
        problems.append((op, "transposed x", large, torch.float32, "transposed"))
        problems.append((op, "4 x [256]", [(256,)] * 4, torch.float32, ""))
    larger = models.gpt2(36, 1280) if on_gpu else large  # With more bytes for each tensor's checks
    norms = (op for op in _OPS if op.name in ("l2norm", "unscale_l2norm"))
    problems += [(op, "774M", larger, torch.bfloat16, "") for op in norms]
    for op, label, shapes, dtype, layout in problems:
        each = sum(
            int(n) * dtype.itemsize if n.isdigit() else 4 * (ord(n) - 96) for n in op.traffic
        )
        name = f"{op.name} {str(dtype).removeprefix('torch.')} {label}".strip()
        work = partial(_work, op, shapes, dtype, layout, device)
        yield Case(name, work, each * models.count(shapes))


def _work(
    op: Op, shapes: models.Shapes, dtype: torch.dtype, layout: str, device: torch.device
) -> Work:
    def make(shapes: models.Shapes) -> Lists:
        lists = []
        for seed, n in enumerate(op.traffic):
            values = models.random(shapes, dtype if n.isdigit() else torch.float32, device, seed)
            lists.append(values if n.isdigit() else [t.abs_() for t in values])
        return [list(map(_LAYOUTS[layout], lists[0])), *lists[1:]]

    def contender(bind: Binder) -> Callable[[], Any]:
        lists = make(shapes)
        call = bind(lists)
        return call if len(lists) == 1 else lambda: (call(), lists[1][1:2] or lists[1])[1][0]

    if len(op.traffic) == 1:
        expected = torch.stack([x.float().norm() for x in make(shapes)[0]]).norm()
    else:  # The reference, on the second tensor, or the only one
        few = [[tensors[-1].cpu()] for tensors in make(shapes[:2])]
        op.ours(few)()
        expected = few[1][0].float().to(device)

    binders = {OURS: op.ours}
    single = dtype == torch.float32
    if op.apex and device.type == "cuda" and (single or op.apex_takes_bf16):
        binders["apex"] = op.apex
    if op.foreach and (single or op.traffic.isdigit()):  # Its state has the parameters' dtype.
        binders["torch"] = op.foreach
    contenders: dict[str, Contender] = {k: partial(contender, v) for k, v in binders.items()}
    return Work(
        contenders, lambda got: relative_error(got[0] if type(got) is tuple else got, expected)
    )
