"""Megatron's tensor-parallel linear layers, with their local product in FP8."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from steadfuse.integrations.megatron.quantizing import Configured
from steadfuse.ops.linear.ops import casts_for, linear
from steadfuse.ops.quant.recipes import Recipe


class _Product(Configured):
    """Comes before Megatron's class, which keeps the parameters and the output's collectives."""

    def __init__(self, *args: Any, config: Any, recipe: Recipe, **keywords: Any) -> None:
        super().__init__(*args, config=config, **keywords)
        self.configure(config, recipe)

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any,
        output_dtype: Any = None,
        **_: Any,
    ) -> Tensor:
        if output_dtype is not None:
            raise ValueError(f"output_dtype must be None in FP8, got {output_dtype}")
        if sequence_parallel:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=tp_group)
        elif allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
        settings = self._settings(weight, casts_for(self.recipe, weight.device), None)
        return linear(input, weight, bias, settings)


class ColumnParallelLinear(_Product, tensor_parallel.ColumnParallelLinear):
    pass


class RowParallelLinear(_Product, tensor_parallel.RowParallelLinear):
    pass
