"""The state of delayed scaling, as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.quant import delayed
from steadfuse.ops.quant.recipes import DelayedScaling

_KEYS = ("amax", "amax_history")


def group_name(group: Any) -> str:
    """Kept in place of the group, which could be neither copied nor pickled."""
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"amax_reduction_group must be a ProcessGroup or None, got {group!r}")
    return "" if group is None else str(group.group_name)


class AmaxHistory(torch.nn.Module):
    """What `DelayedScaling` remembers of some tensors: their amaxes, and the one to scale each by.

    Both are in the state dict, and stay fp32 whatever the module is cast to. They are not buffers,
    which DDP would overwrite with those of rank 0.

    Args:
        tensors: How many.
        amax_reduction_group: Ranks that take the largest of their amaxes, and so share scales.
    """

    def __init__(
        self,
        recipe: DelayedScaling,
        tensors: int = 1,
        amax_reduction_group: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(recipe, DelayedScaling):
            raise TypeError(f"recipe must be a DelayedScaling, got {recipe!r}")
        if not isinstance(tensors, int) or tensors < 1:
            raise ValueError(f"tensors must be a whole number from 1, got {tensors!r}")
        self.recipe, self.group = recipe, group_name(amax_reduction_group)
        self.amax = torch.zeros(tensors, dtype=torch.float32, device=device)
        self.amax_history = self.amax.new_zeros(recipe.amax_history_len, tensors)

    def reset_parameters(self) -> None:
        self.amax.zero_()
        self.amax_history.zero_()

    def state(self, device: torch.device) -> delayed.State:
        """Moves it there first, since FSDP and others move only parameters and buffers."""
        if self.amax.device != device:
            with torch.inference_mode(False):
                self.amax, self.amax_history = (
                    torch.zeros_like(x, device=device) if x.is_meta else x.to(device)
                    for x in (self.amax, self.amax_history)
                )
        most_recent = self.recipe.amax_compute_algo == "most_recent"
        return delayed.State(self.amax_history, self.amax, most_recent, self.group)

    def advance(self, amax: Tensor) -> None:
        """Ends a step in which the tensors had these amaxes. A `Linear` does so by itself."""
        if not isinstance(amax, Tensor) or amax.shape != self.amax.shape:
            raise ValueError(
                f"amax must be a tensor of shape {list(self.amax.shape)}, got {amax!r}"
            )
        delayed.advance([(self.state(amax.device), [amax.float()])])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.state(fn(self.amax).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: getattr(self, key) for key in _KEYS})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Of a history of another length, the newest steps are kept."""
        amax, history = (state.get(prefix + key) for key in _KEYS)
        if amax is None and history is None:
            return
        shapes = [list(x.shape) if isinstance(x, Tensor) else None for x in (amax, history)]
        if not (isinstance(amax, Tensor) and isinstance(history, Tensor)) or not (
            amax.shape == history.shape[1:] == self.amax.shape and len(history)
        ):
            errors, n = args[-1], len(self.amax)
            errors.append(
                f"{prefix}amax and its history must be [{n}] and [steps, {n}], got {shapes}"
            )
            return
        if self.amax.is_meta:
            self.state(amax.device)
        kept = min(len(history), len(self.amax_history)) - 1
        newest = history[len(history) - kept :]
        self.amax_history.copy_(
            torch.nn.functional.pad(newest, (0, 0, len(self.amax_history) - kept, 0))
        )
        self.amax.copy_(amax)
