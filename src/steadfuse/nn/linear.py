"""`torch.nn.Linear` with a recipe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from steadfuse.nn.amax_history import AmaxHistory, group_name
from steadfuse.ops.linear.ops import Settings, Usages, linear, quantize_weight
from steadfuse.ops.quant.recipes import DelayedScaling, Recipe, require_recipe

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
    _cached: Usages | None = None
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
        self._group = group_name(amax_reduction_group)
        self.recipe = recipe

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
            self.scaling = AmaxHistory(recipe, device=self.weight.device)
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
            state = None if self.scaling is None else self.scaling.state()
            overwrite = is_first_microbatch is True
            settings = Settings(
                self._recipe, state, self.save_quantized_weight, accumulate, overwrite
            )
            cached = self._shared_weight(settings, is_first_microbatch)
            y = (_uncompiled_linear if accumulate else linear)(
                input, weight, bias, settings, cached
            )
        return (y, self.bias) if self.return_bias else y

    def _shared_weight(self, settings: Settings, first: bool | None) -> Usages | None:
        if first is None or self._recipe is None:
            if self._cached is not None:
                self._cached = None
            return None
        columnwise = torch.is_grad_enabled() and self.save_quantized_weight
        cached = self._cached
        if first or cached is None or (columnwise and cached.columnwise_data.dim() == 1):
            self._cached = cached = quantize_weight(self.weight, settings, columnwise)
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
            self.scaling.to_empty(device=self.weight.device).reset_parameters()

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", recipe={self._recipe}" if self._recipe else "")
