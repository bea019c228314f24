"""A linear layer for each group of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from steadfuse.nn.quantizing import Quantizing, one_dtype
from steadfuse.ops.grouped.checks import size
from steadfuse.ops.grouped.ops import Projection, project
from steadfuse.ops.grouped.stage import Options, cast_weight, casts_for
from steadfuse.ops.quant.recipes import Recipe
from steadfuse.ops.quant.storage import MOST_MEMBERS


class GroupedLinear(Quantizing):
    """`sf.grouped_linear` with its parameters. See docs/experts.md.

    Args:
        single_grouped_weight: One `weight` [groups, out, in], or else `weight0`, `weight1` and on.
        single_grouped_bias: The same for the bias. By default as for the weight.
        init_method: Is called on each group's weight.

    The other keywords are those of `sf.nn.Linear`.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        single_grouped_weight: bool = True,
        single_grouped_bias: bool | None = None,
        recipe: Recipe | None = None,
        fuse_wgrad_accumulation: bool = False,
        save_quantized_weight: bool = True,
        amax_reduction_group: Any = None,
        params_dtype: torch.dtype | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        return_bias: bool = False,
    ) -> None:
        super().__init__()
        self.num_gemms = num_gemms = size("the number of groups", num_gemms, 1, MOST_MEMBERS)
        self.in_features = in_features = size("in_features", in_features)
        self.out_features = out_features = size("out_features", out_features)
        self._scales_per_role = num_gemms
        self._names: dict[str, list[str]] = {"weight": [], "bias": []}
        single_bias = single_grouped_weight if single_grouped_bias is None else single_grouped_bias
        form: Any = dict(device=device, dtype=one_dtype(dtype, params_dtype))
        weight = torch.empty(num_gemms, out_features, in_features, **form)
        self._register("weight", weight, single_grouped_weight)
        if bias:
            self._register("bias", torch.empty(num_gemms, out_features, **form), single_bias)
        else:
            self.register_parameter("bias", None)
        vars(self).update(init_method=init_method, scaling=None)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.save_quantized_weight = save_quantized_weight
        self.return_bias = return_bias
        self.amax_reduction_group = amax_reduction_group
        self.recipe = recipe
        self.reset_parameters()

    def _register(self, kind: str, whole: Tensor, single: bool) -> None:
        self._names[kind] = [kind] if single else self._each(kind)
        for name, part in zip(self._names[kind], [whole] if single else whole, strict=True):
            self.register_parameter(name, torch.nn.Parameter(part if single else part.clone()))

    def _each(self, kind: str) -> list[str]:
        return [f"{kind}{i}" for i in range(self.num_gemms)]

    def _parts(self, kind: str) -> list[Tensor]:
        return [getattr(self, name) for name in self._names[kind]]

    def _whole(self, kind: str, parts: list[Tensor]) -> Any:
        if not parts:
            return None
        return parts[0] if self._names[kind][0] == kind else torch.stack(parts)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` does."""
        init_method = vars(self)["init_method"]
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        for part in self._parts("weight"):
            if init_method is None:
                part.uniform_(-bound, bound)
            elif part.dim() == 2:
                init_method(part)
            else:
                _initialize_each(part, init_method)
        for part in self._parts("bias"):
            part.uniform_(-bound, bound) if init_method is None else part.zero_()
        self._forget()

    def projection(self, is_first_microbatch: bool | None) -> Projection:
        """The parameters and the state, as the fused layers take them."""
        parts = self._parts("weight")
        weight, bias = self._whole("weight", parts), self._whole("bias", self._parts("bias"))
        casts = casts_for(self._recipe, weight.device)
        settings = self._settings(weight, casts, is_first_microbatch)
        cached = self._shared_weight(cast_weight, weight, settings, is_first_microbatch)
        owners = tuple(parts) if settings.accumulate else ()
        return Projection(weight, bias, Options(settings, cached, owners))

    def forward(
        self,
        input: Tensor,
        m_splits: Tensor | Sequence[int],
        is_first_microbatch: bool | None = None,
    ) -> Any:
        # Accumulation writes to an attribute of the weight, which no graph can hold.
        run = _uncompiled_forward if self.fuse_wgrad_accumulation else _forward
        return run(self, input, m_splits, is_first_microbatch)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes either form of each parameter."""
        for kind, names in self._names.items():
            whole, each = prefix + kind, [prefix + name for name in self._each(kind)]
            if names == [kind]:
                parts = [state.get(key) for key in each]
                shapes = {part.shape if isinstance(part, Tensor) else None for part in parts}
                if whole not in state and len(shapes) == 1 and None not in shapes:
                    state[whole] = torch.stack([state.pop(key) for key in each])
            elif names and each[0] not in state:
                saved = state.get(whole)
                if isinstance(saved, Tensor) and saved.shape[:1] == (self.num_gemms,):
                    state.update(zip(each, state.pop(whole), strict=True))
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.num_gemms}, {sizes}, bias={bool(self._names['bias'])}{super().extra_repr()}"


def _initialize_each(stack: Any, init_method: Callable[[Tensor], Any]) -> None:
    """A stack that FSDP has sharded cannot be taken apart, so a whole one stands in for it."""
    sharded = hasattr(stack, "device_mesh")
    whole = torch.empty(stack.shape, dtype=stack.dtype, device=stack.device) if sharded else stack
    for weight in whole:
        init_method(weight)
    if sharded:
        from torch.distributed.tensor import distribute_tensor

        stack.copy_(distribute_tensor(whole, stack.device_mesh, stack.placements))


def _forward(module: GroupedLinear, x: Tensor, splits: Any, first: bool | None) -> Any:
    weight, bias, options = module.projection(first)
    y = project(x, Projection(weight, None if module.return_bias else bias, options), splits)
    return (y, bias) if module.return_bias else y


_uncompiled_forward = _disable_dynamo(_forward)
