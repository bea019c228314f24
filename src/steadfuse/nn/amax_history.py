"""The state of delayed scaling, as a module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.nn.choices import one_of
from steadfuse.ops.quant import delayed
from steadfuse.ops.quant.hardware import uses_fnuz
from steadfuse.ops.quant.recipes import ROLES, DelayedScaling


def group_name(group: Any) -> str:
    """Kept in place of the group, which could be neither copied nor pickled."""
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"amax_reduction_group must be a ProcessGroup or None, got {group!r}")
    return "" if group is None else str(group.group_name)


class AmaxHistory(torch.nn.Module):
    """The scales of some tensors under `DelayedScaling`, and the amaxes that they come from.

    Both buffers stay in fp32 whatever the module is cast to. A scale is 0 until its first amax.

    Args:
        roles: One for each tensor, as in `quantize`.
        amax_reduction_group: Ranks that take the largest of their amaxes, and so share scales.
    """

    scale: Tensor
    amax_history: Tensor

    def __init__(
        self,
        recipe: DelayedScaling,
        roles: Sequence[str] = ROLES,
        amax_reduction_group: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(recipe, DelayedScaling):
            raise TypeError(f"recipe must be a DelayedScaling, got {recipe!r}")
        self.recipe, self.group = recipe, group_name(amax_reduction_group)
        self._roles = [ROLES.index(one_of("a role", role, ROLES)) for role in roles]
        shapes = {"scale": (len(roles),), "amax_history": (recipe.amax_history_len, len(roles))}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device=device))

    def reset_parameters(self) -> None:
        self.scale.zero_()
        self.amax_history.zero_()

    def state(self) -> delayed.State:
        recipe, scale = self.recipe, self.scale
        fnuz = uses_fnuz(scale.device)
        formats = [recipe.cast(role, fnuz).fp8 for role in self._roles]
        most_recent = recipe.amax_compute_algo == "most_recent"
        return delayed.State(
            self.amax_history, scale, formats, recipe.margin, most_recent, self.group
        )

    def advance(self, amax: Tensor) -> None:
        """Ends a step in which the tensors had these amaxes. A `Linear` does so by itself."""
        scale = self.scale
        if not isinstance(amax, Tensor) or (amax.shape, amax.device) != (scale.shape, scale.device):
            raise ValueError(f"amax must be {list(scale.shape)} on {scale.device}, got {amax!r}")
        delayed.advance([(self.state(), [amax.float()])])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_fp32(old: Tensor) -> Tensor:
            new = fn(old)
            if old.is_meta:  # What `to_empty` gives would be taken for scales.
                return torch.zeros_like(new, dtype=torch.float32)
            return new if new.dtype == torch.float32 else old.to(new.device)

        return super()._apply(keeping_fp32, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        names = prefix + "scale", prefix + "amax_history"
        if not any(name in state for name in names):
            return
        history = state.get(names[1])
        if isinstance(history, Tensor) and history.dim() == 2 and len(history):
            # Of another length, the newest steps are kept.
            fitted = history.new_zeros(len(self.amax_history), history.shape[1])
            kept = min(len(history), len(fitted)) - 1
            fitted[len(fitted) - kept :] = history[len(history) - kept :]
            state[names[1]] = fitted
        super()._load_from_state_dict(state, prefix, *args)
        for name, buffer in self.named_buffers():
            setattr(self, name, buffer.float())
