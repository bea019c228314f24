"""Why a model cannot have a piece that is set for all of it. Each gives None if it can."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from steadfuse.integrations.transformers import experts as mixtures
from steadfuse.integrations.transformers.families import function_of
from steadfuse.integrations.transformers.loss import causal_loss
from steadfuse.integrations.transformers.swaps import original

_ON_LOGITS = r"logit.*(scal|cap|mult)|head_mult"  # As in final_logit_softcapping


def _names_in(function: Any) -> tuple[str, ...]:
    found = function_of(function)
    return () if found is None else found.__code__.co_names


def attention(model: Any) -> str | None:
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return "it caps its scores"
    # A model that takes FlexAttention's masks hands them on unread, unless it asks for their type.
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    kinds = {original(module) for module in model.modules() if "Attention" in type(module).__name__}
    reads = any(
        "BlockMask" in _names_in(f) for kind in kinds for f in vars(kind).values() if callable(f)
    )
    if reads or not all(p._supports_attention_backend and p._supports_flex_attn for p in parts):
        return "the model takes no attention backend with masks of its own"
    return None


def experts(model: Any) -> str | None:
    found = filter(mixtures.are_experts, model.modules())
    return None if all(map(mixtures.activation_of, found)) else "not all experts are a known SwiGLU"


def loss(model: Any) -> str | None:
    if original(model.get_output_embeddings()) is not torch.nn.Linear:
        return "the head is no plain linear layer"
    chosen = getattr(model, "_loss_function", LOSS_MAPPING.get(model.loss_type))
    # A subclass's forward pass may go on to its base's.
    names = [n for kind in type(model).__mro__ for n in _names_in(vars(kind).get("forward"))]
    if chosen not in (ForCausalLMLoss, causal_loss) or "loss_function" not in names:
        return "the model has a loss of its own"
    owners, factors = (
        (model, model.config.get_text_config()),
        [n for n in names if re.search(_ON_LOGITS, n)],
    )
    if any(getattr(owner, name, None) is not None for owner in owners for name in factors):
        return "the model scales or caps its logits"
    return None
