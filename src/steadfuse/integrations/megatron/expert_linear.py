"""One projection of this rank's experts: stacked parameters, and their place in a checkpoint."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel.layers import (
    _initialize_affine_weight_cpu,
    _initialize_affine_weight_gpu,
)
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from megatron.core.utils import divide
from torch import Tensor

from steadfuse.integrations.megatron.placement import placement
from steadfuse.integrations.megatron.quantizing import EXTRA, Configured
from steadfuse.nn.grouped_linear import GroupedLinear
from steadfuse.ops.quant.recipes import ROLES, Recipe


class ExpertLinear(Configured, GroupedLinear):
    """Expert tensor parallelism divides the `first` one's outputs, and the other's inputs."""

    weight: Any
    bias: Any

    def __init__(
        self, experts: int, config: Any, groups: Any, recipe: Recipe | None, *, first: bool
    ) -> None:
        halves = 2 if first and config.gated_linear_unit else 1
        features = halves * divide(config.moe_ffn_hidden_size, groups.expt_tp.size())
        sizes = (config.hidden_size, features) if first else (features, config.hidden_size)
        options = dict(bias=config.add_bias_linear, init_method=_leave, **placement(config))
        super().__init__(experts, *sizes, **options)
        self.groups, self.halves, self.axis = groups, halves, 0 if first else 1
        self.configure(config, recipe)
        if config.perform_initialization:
            self._initialize(
                config, config.init_method if first else config.output_layer_init_method
            )

        tensor_parallel.set_tensor_model_parallel_attributes(
            self.weight, True, 1 + self.axis, halves
        )
        if first and self.bias is not None:
            tensor_parallel.set_tensor_model_parallel_attributes(self.bias, True, 1, halves)
        tensor_ranks = config.tensor_model_parallel_size, config.expert_tensor_parallel_size
        as_dense = config.expert_model_parallel_size == 1 and tensor_ranks[0] == tensor_ranks[1]
        for parameter in self.parameters():
            vars(parameter)["allreduce"] = as_dense  # Over which data-parallel group

    def _initialize(self, config: Any, method: Any) -> None:
        ranks, axis = self.groups.expt_tp, self.axis
        whole = [self.out_features, self.in_features]
        part = whole[axis]
        whole[axis] *= ranks.size()
        for weight in self.weight.detach():
            if config.use_cpu_initialization:
                place = dict(rank=ranks.rank(), world_size=ranks.size())
                _initialize_affine_weight_cpu(
                    weight, *whole, part, axis, method, self.halves, **place
                )
            else:
                _initialize_affine_weight_gpu(weight, method, axis, self.halves, is_expert=True)

    def shards(self, prefix: str, name: str, offsets: Any, metadata: Any) -> dict[str, Any]:
        """In a checkpoint, experts lie as those of `SequentialMLP` and `TEGroupedMLP` do."""
        singleton = (metadata or {}).get("singleton_local_shards", False)
        tensor_rank, data_rank = self.groups.expt_tp.rank(), self.groups.expt_dp.rank()
        state = {}
        for kind, parameter in self.named_parameters():
            axis = None if kind == "bias" and self.axis else self.axis
            state[f"{prefix}{name}.{kind}"] = ShardedTensorFactory(
                f"{prefix}experts.{name}.{kind}",
                parameter,
                partial(self._split, offsets, singleton, axis),
                partial(_merge, parameter.shape),
                (0, tensor_rank if axis is None else 0, data_rank),
            )
        for i, scales in enumerate(self._scales_of_each()):
            key, own = self._place(f"{prefix}experts.{name}.{EXTRA}", offsets, singleton, i)
            shard = make_sharded_object_for_checkpoint(
                scales, key, own, (0, tensor_rank, data_rank)
            )
            state[f"{prefix}{name}.{EXTRA}{i}"] = shard
        return state

    def _place(self, key: str, offsets: Any, singleton: bool, local: int) -> tuple[str, Any]:
        """An expert has a key of its own, such as `experts.5.linear_fc1.weight`, or an axis."""
        ranks = self.groups.ep
        expert = ranks.rank() * self.num_gemms + local
        if singleton:
            start, *end = key.rsplit(".", 2)
            return ".".join([start, str(expert), *end]), offsets
        return key, (*offsets, (len(offsets), expert, ranks.size() * self.num_gemms))

    def _split(
        self,
        offsets: Any,
        singleton: bool,
        axis: int | None,
        key: str,
        stack: Tensor,
        replica_id: Any,
        flattened_range: slice | None,
    ) -> list[Any]:
        """Of a parameter, or of the optimizer's state for it."""
        if flattened_range is not None:
            raise ValueError(f"{key} cannot be saved flattened: use another sharding type")
        ranks = self.groups.expt_tp
        shards: list[Any] = []
        for i, part in enumerate(stack.detach()):
            own_key, own = self._place(key, offsets, singleton, i)
            across = [] if axis is None else [(len(own) + axis, ranks.rank(), ranks.size())]
            shard = ShardedTensor.from_rank_offsets(
                own_key, part, *own, *across, replica_id=replica_id, prepend_axis_num=len(own)
            )
            gated = self.halves == 2
            shards += (
                apply_swiglu_sharded_factory(shard, own, singleton).build() if gated else [shard]
            )
        return shards

    def _scales_of_each(self) -> list[Any]:
        """As a dense layer would save them, so that experts can move between ranks."""
        if (scales := self.get_extra_state()) is None:
            return [None] * self.num_gemms
        by_role = {key: x.unflatten(-1, (len(ROLES), -1)) for key, x in scales.items()}
        return [
            {key: x[..., i].clone() for key, x in by_role.items()} for i in range(self.num_gemms)
        ]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        each = [state.pop(f"{prefix}{EXTRA}{i}", None) for i in range(self.num_gemms)]
        if all(isinstance(scales, dict) for scales in each):
            stacks = {key: torch.stack([scales[key] for scales in each], -1) for key in each[0]}
            state[prefix + EXTRA] = {key: stack.flatten(-2) for key, stack in stacks.items()}
        super()._load_from_state_dict(state, prefix, *args)


def _leave(weight: Tensor) -> None:
    """An `init_method` that draws no random numbers."""


def _merge(shape: torch.Size, shards: list[Tensor]) -> Tensor:
    return torch.cat(shards).view(shape)
