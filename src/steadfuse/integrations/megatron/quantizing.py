"""What the dense and the grouped layers share: the options of a recipe, and its saved state."""

from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from steadfuse.nn.quantizing import Quantizing
from steadfuse.ops.linear.ops import Settings
from steadfuse.ops.quant.recipes import DelayedScaling, Recipe
from steadfuse.ops.quant.storage import Cast

EXTRA = "_extra_state"


class Configured(Quantizing):
    """Delayed scales are saved as `_extra_state`, a key that every linear layer of Megatron has.

    So a distributed checkpoint, which wants every key, loads with or without them.
    """

    def configure(self, config: Any, recipe: Recipe | None) -> None:
        vars(self)["scaling"] = None
        self.fuse_wgrad_accumulation = config.gradient_accumulation_fusion
        # A pipeline would keep a copy for each microbatch in flight.
        pipelined = config.pipeline_model_parallel_size > 1
        self.save_quantized_weight = not (pipelined or config.disable_parameter_transpose_cache)
        group = None
        if isinstance(recipe, DelayedScaling):
            group = parallel_state.get_amax_reduction_group(
                with_context_parallel=True, tp_only_amax_red=config.tp_only_amax_red
            )
        self.amax_reduction_group = group if group is not None and group.size() > 1 else None
        self.recipe = recipe

    def _settings(self, weight: Tensor, casts: tuple[Cast, ...], first: bool | None) -> Settings:
        if self.fuse_wgrad_accumulation and hasattr(weight, "__fsdp_param__"):
            raise ValueError("under Megatron-FSDP, gradient_accumulation_fusion must be False")
        return super()._settings(weight, casts, first)

    def get_extra_state(self) -> dict[str, Tensor] | None:
        if self.scaling is None:
            return None
        return {key: x.to("cpu", copy=True) for key, x in self.scaling.state_dict().items()}

    def set_extra_state(self, state: Any) -> None:
        """`_load_from_state_dict` has taken it apart."""

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        state = super().state_dict(*args, **keywords)
        if self.scaling is not None:
            for key in self.scaling.state_dict(prefix=keywords.get("prefix", "") + "scaling."):
                del state[key]
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if isinstance(scales := state.get(prefix + EXTRA), dict):  # TransformerEngine's is not.
            state.update({f"{prefix}scaling.{key}": value for key, value in scales.items()})
        super()._load_from_state_dict(state, prefix, *args)
        missing = args[2]
        if prefix + EXTRA in missing:
            missing.remove(prefix + EXTRA)
