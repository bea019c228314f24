"""What the layers that take a recipe share: it, its state, and the kept cast of the weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadfuse.nn.amax_history import AmaxHistory, group_name
from steadfuse.ops.linear.ops import Settings
from steadfuse.ops.quant import delayed
from steadfuse.ops.quant.recipes import ROLES, DelayedScaling, Recipe, require_recipe
from steadfuse.ops.quant.storage import Cast


def one_dtype(dtype: torch.dtype | None, params_dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and params_dtype not in (None, dtype):
        raise ValueError(f"dtype is {dtype}, but params_dtype is {params_dtype}")
    return dtype or params_dtype


class Quantizing(torch.nn.Module):
    """For a layer whose first parameter is a weight."""

    _recipe: Recipe | None = None
    _cached: Any = None
    _cached_for_training = False
    _scales_per_role = 1
    scaling: AmaxHistory | None
    fuse_wgrad_accumulation: bool
    save_quantized_weight: bool

    @property
    def amax_reduction_group(self) -> Any:
        return delayed.group_named(self._group)

    @amax_reduction_group.setter
    def amax_reduction_group(self, group: Any) -> None:
        self._group = group_name(group)
        if self.scaling is not None:
            self.scaling.group = self._group

    @property
    def recipe(self) -> Recipe | None:
        """Setting another one drops the delayed scales and the cached weight."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        if recipe is not None:
            require_recipe(recipe)
        if recipe == self._recipe:
            return
        self._recipe, self._cached = recipe, None
        del self.scaling
        self.scaling = None
        if isinstance(recipe, DelayedScaling):
            tensors, device = len(ROLES) * self._scales_per_role, next(self.parameters()).device
            self.scaling = AmaxHistory(recipe, tensors, device=device)
            self.scaling.group = self._group

    def _forget(self) -> None:
        self._cached = None
        if self.scaling is not None:
            self.scaling.reset_parameters()

    def _settings(self, weight: Tensor, casts: tuple[Cast, ...], first: bool | None) -> Settings:
        if first is not None and not isinstance(first, bool):
            raise TypeError(f"is_first_microbatch must be True, False or None, got {first!r}")
        state = None if self.scaling is None else self.scaling.state(weight.device)
        accumulate = self.fuse_wgrad_accumulation and weight.requires_grad
        return Settings(casts, state, self.save_quantized_weight, accumulate, first is True)

    def _shared_weight(
        self, cast: Callable[..., Any], weight: Tensor, settings: Settings, first: bool | None
    ) -> Any:
        """`cast` takes the weight, the settings, and whether backward's usage is wanted too."""
        if first is None or self._recipe is None:
            if self._cached is not None:
                self._cached = None
            return None
        cached, training = self._cached, torch.is_grad_enabled()
        if first or cached is None or (training and not self._cached_for_training):
            cached = cast(weight, settings, training and self.save_quantized_weight)
            self._cached, self._cached_for_training = cached, training
        return cached

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A checkpoint of any recipe loads under any other. New weights get no old scales."""
        self._cached = None
        state.pop(prefix + "_extra_state", None)  # TransformerEngine's pickle of its own scales
        extras = [key for key in state if key.startswith(prefix + "scaling.")]
        if self.scaling is None:
            for key in extras:
                del state[key]
        super()._load_from_state_dict(state, prefix, *args)
        if not extras and any(key.startswith(prefix + "weight") for key in state):
            self._forget()

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", recipe={self._recipe}" if self._recipe else "")
