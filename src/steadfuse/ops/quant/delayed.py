"""Advances delayed scales: once after a backward pass, and for all modules together."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.reference import scale_for
from steadfuse.ops.quant.storage import Cast
from steadfuse.runtime.autograd import is_recorded
from steadfuse.runtime.registry import OPS


class State(NamedTuple):
    """Of n tensors that are quantized at each step."""

    history: Tensor  # [steps, n]. The newest is last, and row 0 is room for the next.
    scale: Tensor  # [n], and 0 until there has been an amax
    formats: Sequence[int]  # Places in FORMATS
    margin: int
    most_recent: bool
    group: str  # The name of a process group to take the largest amax over, or ""


@torch.no_grad()
def advance(steps: Sequence[tuple[State, Sequence[Tensor]]]) -> None:
    """Each state takes its n amaxes. Like states share their launches and one collective."""
    alike: dict[object, list[tuple[State, Sequence[Tensor]]]] = {}
    for state, amaxes in steps:
        key = (state.history.shape, state.history.device, tuple(state.formats), *state[3:])
        alike.setdefault(key, []).append((state, amaxes))
    for batch in alike.values():
        first = batch[0][0]
        # By way of .data, since another graph may have saved them, and may go on with new scales.
        histories = [state.history.data for state, _ in batch]
        scales = [state.scale.data for state, _ in batch]
        amax = torch.cat([amax for _, amaxes in batch for amax in amaxes]).view(len(batch), -1)
        if first.group:
            group = dist.distributed_c10d._resolve_process_group(first.group)  # type: ignore[attr-defined,arg-type]
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)
        history = torch.stack(histories)
        history[:, 0] = amax
        amax = amax if first.most_recent else history.amax(1)
        rules = [Cast(TENSOR, fp8, margin=first.margin).rule(amax.dtype) for fp8 in first.formats]
        scale = torch.stack(list(map(scale_for, amax.unbind(1), rules)), 1)
        scale = scale.where((amax > 0) & amax.isfinite(), torch.stack(scales))
        history = history.roll(-1, 1)
        history[:, 0] = 0
        torch._foreach_copy_(histories + scales, history.unbind() + scale.unbind())


class _Pass:
    """The amaxes of one backward pass. Only the autograd engine holds it, so a failed pass leaves
    nothing behind."""

    def __init__(self) -> None:
        self.steps: dict[int, tuple[State, Sequence[Tensor]]] = {}

    def __call__(self) -> None:
        _running.discard(self)
        advance(list(self.steps.values()))


_running: weakref.WeakSet[_Pass] = weakref.WeakSet()


def _current_pass() -> _Pass:
    """The outermost: reentrant checkpointing runs one backward pass inside another."""
    for running in _running:
        return running
    new = _Pass()
    torch.autograd.Variable._execution_engine.queue_callback(new)
    _running.add(new)
    return new


def note_forward() -> None:
    """A forward pass within a backward one is a recomputation, whose scales must stay until the
    outer pass ends."""
    if not is_recorded() and torch._C._current_graph_task_id() != -1:
        _current_pass()


def _record(token: Tensor, amaxes: Sequence[Tensor], state: State) -> Tensor:
    steps, key = _current_pass().steps, state.history.data_ptr()
    if key in steps:
        amaxes = torch._foreach_maximum(list(amaxes), list(steps[key][1]))
    steps[key] = (state, amaxes)
    return token


_recorded = OPS.opaque(
    "_record_amaxes(Tensor token, Tensor[] amaxes, Tensor history, Tensor scale, int[] formats, "
    "int margin, bool most_recent, str group) -> Tensor",
    # Copies, since a compiler reuses the memory of what an op was given.
    lambda token, amaxes, *state: _record(token.clone(), [torch.cat(amaxes)], State(*state)),
    lambda token, *_: torch.empty_like(token),
    tags=[torch.Tag.cudagraph_unsafe],
)


def record(token: Tensor, amaxes: Sequence[Tensor], state: State) -> Tensor:
    """For a backward pass, at whose end `state` will advance. Returns `token`, which the caller
    must go on to use, so that no compiler drops this."""
    if is_recorded():
        return _recorded(token, list(amaxes), *state)  # type: ignore[no-any-return]
    return _record(token, amaxes, state)
