"""`torch.nn.Linear` with a recipe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from steadfuse.nn.amax_history import AmaxHistory, group_name
from steadfuse.ops.linear.ops import Settings, casts_for, linear, quantize_weight
from steadfuse.ops.quant import delayed
from steadfuse.ops.quant.planned import Results
from steadfuse.ops.quant.recipes import ROLES, DelayedScaling, Recipe, require_recipe

# It writes to an attribute of the weight from the backward pass, which no graph can hold.
_uncompiled_linear = _disable_dynamo(linear)


class Linear(torch.nn.Linear):
    """With a `recipe`, all three matrix products are in FP8. See docs/linear.md.

    Args:
        recipe: From `sf.quant`, or None for plain PyTorch's arithmetic. It can be set later.
        fuse_wgrad_accumulation: Add the weight's gradient to `weight.main_grad`, not `weight.grad`.
        save_quantized_weight: Keep the transposed FP8 weight for the backward pass. If not, that
            pass casts it again.
        amax_reduction_group: For `DelayedScaling`, the ranks that share their scales.
        params_dtype, init_method, return_bias: As in TransformerEngine.
    """

    _recipe: Recipe | None = None
    _cached: Results | None = None
    _cached_for_training = False
    scaling: AmaxHistory | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
        fuse_wgrad_accumulation: bool = False,
        save_quantized_weight: bool = True,
        amax_reduction_group: Any = None,
        params_dtype: torch.dtype | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        return_bias: bool = False,
    ) -> None:
        if dtype is not None and params_dtype not in (None, dtype):
            raise ValueError(f"dtype is {dtype}, but params_dtype is {params_dtype}")
        vars(self).update(init_method=init_method, scaling=None)  # The base class resets them.
        super().__init__(in_features, out_features, bias, device, dtype or params_dtype)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.save_quantized_weight = save_quantized_weight
        self.return_bias = return_bias
        self.amax_reduction_group = amax_reduction_group
        self.recipe = recipe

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
            self.scaling = AmaxHistory(recipe, len(ROLES), device=self.weight.device)
            self.scaling.group = self._group

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if (init_method := vars(self)["init_method"]) is None:
            super().reset_parameters()
        else:
            init_method(self.weight)
            if self.bias is not None:
                self.bias.zero_()
        self._cached = None
        if self.scaling is not None:
            self.scaling.reset_parameters()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """`is_first_microbatch` lets a step's microbatches share one cast of the weight: True
        makes and keeps it, False uses it, and None neither. True also overwrites `main_grad`."""
        if is_first_microbatch is not None and not isinstance(is_first_microbatch, bool):
            raise TypeError(
                f"is_first_microbatch must be True, False or None, got {is_first_microbatch!r}"
            )
        weight, bias = self.weight, None if self.return_bias else self.bias
        accumulate = self.fuse_wgrad_accumulation and weight.requires_grad
        if self._recipe is None and not accumulate:
            y = torch.nn.functional.linear(input, weight, bias)
        else:
            state = None if self.scaling is None else self.scaling.state(weight.device)
            overwrite = is_first_microbatch is True
            settings = Settings(
                casts_for(self._recipe, weight.device),
                state,
                self.save_quantized_weight,
                accumulate,
                overwrite,
            )
            cached = self._shared_weight(settings, is_first_microbatch)
            y = (_uncompiled_linear if accumulate else linear)(
                input, weight, bias, settings, cached
            )
        return (y, self.bias) if self.return_bias else y

    def _shared_weight(self, settings: Settings, first: bool | None) -> Results | None:
        if first is None or self._recipe is None:
            if self._cached is not None:
                self._cached = None
            return None
        cached, training = self._cached, torch.is_grad_enabled()
        if first or cached is None or (training and not self._cached_for_training):
            cached = quantize_weight(self.weight, settings, training and self.save_quantized_weight)
            self._cached, self._cached_for_training = cached, training
        return cached

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A checkpoint of any recipe loads under any other. New weights get no old scales."""
        self._cached = None
        extras = [key for key in state if key.startswith(prefix + "scaling.")]
        if self.scaling is None:
            for key in extras:
                del state[key]
        super()._load_from_state_dict(state, prefix, *args)
        if self.scaling is not None and not extras and prefix + "weight" in state:
            self.scaling.reset_parameters()

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", recipe={self._recipe}" if self._recipe else "")
