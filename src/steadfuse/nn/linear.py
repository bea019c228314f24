"""`torch.nn.Linear` with a recipe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from steadfuse.nn.quantizing import Quantizing, one_dtype
from steadfuse.ops.linear.ops import CastInput, Settings, casts_for, linear, quantize_weight
from steadfuse.ops.quant.recipes import Recipe

# It writes to an attribute of the weight from the backward pass, which no graph can hold.
_uncompiled_linear = _disable_dynamo(linear)


class Linear(Quantizing, torch.nn.Linear):
    """With a `recipe`, all three matrix products are in FP8. See docs/linear.md.

    Args:
        recipe: From `sf.quant`, or None for plain PyTorch's arithmetic. It can be set later.
        fuse_wgrad_accumulation: Add the weight's gradient to `weight.main_grad`, not `weight.grad`.
        save_quantized_weight: Keep the transposed FP8 weight for the backward pass. If not, that
            pass casts it again.
        amax_reduction_group: For `DelayedScaling`, the ranks that share their scales.
        params_dtype, init_method, return_bias: As in TransformerEngine.
    """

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
        vars(self).update(init_method=init_method, scaling=None)  # The base class resets them.
        super().__init__(in_features, out_features, bias, device, one_dtype(dtype, params_dtype))
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.save_quantized_weight = save_quantized_weight
        self.return_bias = return_bias
        self.amax_reduction_group = amax_reduction_group
        self.recipe = recipe

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if (init_method := vars(self)["init_method"]) is None:
            super().reset_parameters()
        else:
            init_method(self.weight)
            if self.bias is not None:
                self.bias.zero_()
        self._forget()

    def settings(self, is_first_microbatch: bool | None = None) -> Settings:
        casts = casts_for(self._recipe, self.weight.device)
        return self._settings(self.weight, casts, is_first_microbatch)

    def forward(self, input: Tensor | CastInput, is_first_microbatch: bool | None = None) -> Any:
        """`is_first_microbatch` lets a step's microbatches share one cast of the weight: True
        makes and keeps it, False uses it, and None neither. True also overwrites `main_grad`."""
        weight, bias = self.weight, None if self.return_bias else self.bias
        settings = self.settings(is_first_microbatch)
        if settings.casts or settings.accumulate or isinstance(input, CastInput):
            cached = self._shared_weight(quantize_weight, weight, settings, is_first_microbatch)
            run = _uncompiled_linear if settings.accumulate else linear
            y = run(input, weight, bias, settings, cached)
        else:
            y = torch.nn.functional.linear(input, weight, bias)
        return (y, self.bias) if self.return_bias else y
