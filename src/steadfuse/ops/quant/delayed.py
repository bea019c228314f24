"""Advances delayed scales: once after a backward pass, and for all modules together."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from steadfuse.runtime.autograd import is_recorded
from steadfuse.runtime.registry import OPS


class State(NamedTuple):
    """Of n tensors that are quantized at each step."""

    history: Tensor  # [steps, n]. The newest is last, and row 0 is room for the next.
    amax: Tensor  # [n]: what the scales come from, and 0 until there is one
    most_recent: bool
    group: str  # The name of a process group to take the largest amax over, or ""


def group_named(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name) if name else None


@torch.no_grad()
def advance(steps: Sequence[tuple[State, Sequence[Tensor]]]) -> None:
    """Each state takes its n amaxes. Like states share their launches and one collective."""
    alike: dict[object, list[tuple[State, Sequence[Tensor]]]] = {}
    for state, amaxes in steps:
        key = (state.history.shape, state.history.device, state.most_recent, state.group)
        alike.setdefault(key, []).append((state, amaxes))
    for batch in alike.values():
        first = batch[0][0]
        # By way of .data, since another graph may have saved them, and may go on with new scales.
        histories = [state.history.data for state, _ in batch]
        current = [state.amax.data for state, _ in batch]
        amax = torch.cat([amax for _, amaxes in batch for amax in amaxes]).view(len(batch), -1)
        amax = amax.nan_to_num(0, 0, 0)  # One overflow would hold a scale for the whole history.
        if first.group:
            dist.all_reduce(amax, dist.ReduceOp.MAX, group_named(first.group))
        history = torch.stack(histories)
        history[:, 0] = amax
        amax = amax if first.most_recent else history.amax(1)
        amax = amax.where(amax > 0, torch.stack(current))
        history = history.roll(-1, 1)
        history[:, 0] = 0
        torch._foreach_copy_(histories + current, history.unbind() + amax.unbind())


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


def _note_forward(amax: Tensor) -> Tensor:
    if torch._C._current_graph_task_id() != -1:
        _current_pass()
    return amax


_noted = OPS.opaque(
    "_note_forward(Tensor amax) -> Tensor",
    lambda amax: _note_forward(amax.clone()),
    torch.empty_like,
    tags=[torch.Tag.cudagraph_unsafe],
)


def for_forward(state: State) -> Tensor:
    """The amaxes to scale by. A forward pass within a backward one is a recomputation, so they must
    then stay until the outer pass ends."""
    return (_noted if is_recorded() else _note_forward)(state.amax)


def _record(token: Tensor, amaxes: Sequence[Tensor], state: State) -> Tensor:
    steps, key = _current_pass().steps, state.history.data_ptr()
    if key in steps:
        amaxes = torch._foreach_maximum(list(amaxes), list(steps[key][1]))
    steps[key] = (state, amaxes)
    return token


def _record_copies(token: Tensor, amaxes: list[Tensor], *state: Any) -> Tensor:
    """A compiler reuses the memory of what an op was given."""
    return _record(token.clone(), torch.cat(amaxes).chunk(len(amaxes)), State(*state))


_recorded = OPS.opaque(
    "_record_amaxes(Tensor token, Tensor[] amaxes, Tensor history, Tensor amax, bool most_recent, "
    "str group) -> Tensor",
    _record_copies,
    lambda token, *_: torch.empty_like(token),
    tags=[torch.Tag.cudagraph_unsafe],
)


def record(token: Tensor, amaxes: Sequence[Tensor], state: State) -> Tensor:
    """For a backward pass, at whose end `state` will advance. Returns `token`, which the caller
    must go on to use, so that no compiler drops this."""
    if is_recorded():
        return _recorded(token, list(amaxes), *state)  # type: ignore[no-any-return]
    return _record(token, amaxes, state)
