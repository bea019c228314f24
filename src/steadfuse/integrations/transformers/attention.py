"""`sf.attention` behind transformers' interfaces for attention and for its masks.

A causal mask, with a window, padding or documents, is never made as a matrix. Any other is
transformers' own for SDPA, and goes there unless the layer has sinks.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steadfuse.integrations.transformers import call
from steadfuse.ops.attention.ops import attention

_CAUSAL, _WINDOW, _PACKED = (
    "causal_mask_function",
    "sliding_window_overlay",
    "packed_sequence_mask_function",
)
_BANDED = {_CAUSAL, _WINDOW, _PACKED, "and_masks", "remap_positions_for_packed_sequence"}


def _starts(first: Tensor) -> Tensor:
    """cu_seqlens from [batch, tokens], which is True where a document starts within a row."""
    return pad(pad(first[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True).nonzero()[:, 0]


class Band:
    """A causal mask over the tokens of one forward pass. The layers share what it works out."""

    ndim = 4  # `generate` hands a finished mask back, and transformers asks this of it.

    def __init__(self, window: int | None, real: Tensor | None, documents: Tensor | None) -> None:
        """`real` is False for padding, and `documents` numbers them. Both are [batch, tokens]."""
        self.options: dict[str, Any] = dict(causal=True, window=window and (window - 1, 0))
        self.settled = True
        if documents is not None:
            self._pack(_starts(documents != documents.roll(1, 1)))
        elif real is None or real.all():
            self.settled = False
        elif (real[:, 1:] <= real[:, :-1]).all():
            self.options["cu_seqlens_q"] = pad(real.sum(1).cumsum(0), (1, 0))
        else:
            self.options["mask"] = ~real[:, None, None]

    def _pack(self, starts: Tensor) -> None:
        self.options |= dict(layout="thd", cu_seqlens_q=starts)

    @torch.compiler.disable
    def settle(self, shape: Any, starts: Tensor | None, positions: Tensor | None) -> None:
        """Looks for documents among the arguments that only a layer gets."""
        given = call.current().positions  # Reading them waits for the GPU.
        if starts is None and given and positions is not None and positions.shape[1:] == shape[1:]:
            starts = _starts((positions == 0).expand(shape))
            starts = starts if len(starts) > shape[0] + 1 else None
        if starts is not None:
            self._pack(starts)
        self.settled = True


def _parts(function: Any) -> Iterator[tuple[str, list[Any]]]:
    """transformers builds a mask of closures. Yields the maker of each, and what it holds."""
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    yield getattr(function, "__qualname__", "").partition(".")[0], held
    for value in held:
        for inner in value if isinstance(value, tuple) else (value,):
            if callable(inner):
                yield from _parts(inner)


@torch.compiler.disable
def mask(**given: Any) -> Any:
    real, parts = given.get("attention_mask"), dict(_parts(given.get("mask_function")))
    if isinstance(real, Band):
        return real
    banded = _CAUSAL in parts and parts.keys() <= _BANDED and not given.get("use_vmap")
    unwanted = not given.get("allow_is_causal_skip", True) and _PACKED not in parts
    tokens = given["q_length"]
    if not banded or unwanted or given["kv_length"] != tokens or given["q_offset"] != 0:
        return sdpa_mask(**given)
    real = real if real is None else pad(real, (0, tokens - real.shape[1]))
    window, documents = (parts.get(name, [None])[0] for name in (_WINDOW, _PACKED))
    return Band(window, real, documents)


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **given: Any,
) -> Any:
    """From [batch, heads, tokens, d] to [batch, tokens, heads, d]."""
    if given.get("softcap") is not None:
        raise ValueError(f"steadfuse's attention has no softcap, got {given['softcap']}")
    bias, (batch, _, tokens, _) = given.get("position_bias"), query.shape
    if isinstance(attention_mask, Band):
        if not attention_mask.settled:
            found = given.get("cu_seq_lens_q"), given.get("position_ids")
            attention_mask.settle((batch, tokens), *found)
        options = attention_mask.options
    elif s_aux is None:
        args = (query, key, value, attention_mask, dropout, scaling)
        return sdpa_attention_forward(module, *args, **given)
    elif attention_mask is None:
        options = dict(
            causal=tokens > 1 and given.get("is_causal", module.is_causal) and "top_left"
        )
    elif attention_mask.dtype == torch.bool:
        options = dict(mask=~attention_mask)
    else:
        options, bias = {}, attention_mask if bias is None else attention_mask + bias

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if "layout" in options:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = attention(q, k, v, scale=scaling, dropout=dropout, sink=s_aux, bias=bias, **options)
    return out.unflatten(0, (batch, tokens)) if "layout" in options else out, None
