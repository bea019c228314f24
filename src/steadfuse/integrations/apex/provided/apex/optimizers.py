"""`sf.optim`, whose arguments are apex's already."""

from typing import Any

from steadfuse import optim
from steadfuse.optim import FusedAdagrad, FusedNovoGrad, FusedSGD
from steadfuse.optim.base import FusedOptimizer

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]


class _StepInGroup(FusedOptimizer):
    """State dicts have the step count where apex's do, and Megatron's checkpoints look for it."""

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        states = saved["state"] = dict(saved["state"])
        for group in saved["param_groups"]:
            counted = [key for key in group["params"] if "step" in states.get(key, ())]
            counts = {int(states[key]["step"]) for key in counted}
            if counts:
                group["step"] = max(counts)
            if len(counts) == 1:  # Otherwise each parameter keeps its own too.
                for key in counted:
                    states[key] = {name: x for name, x in states[key].items() if name != "step"}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Megatron saves moments of zero, and no count, before the first step."""
        groups = [{"step": 0, **group} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})


class FusedAdam(_StepInGroup, optim.FusedAdam):
    """`sf.optim.FusedAdam`, with apex's layout of state dicts."""


class FusedLAMB(_StepInGroup, optim.FusedLAMB):
    """`sf.optim.FusedLAMB`, with apex's layout of state dicts."""
