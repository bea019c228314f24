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

from steadfuse.integrations.transformers import decoder
from steadfuse.ops.attention.ops import attention
from steadfuse.ops.attention.problem import LARGEST_HEAD

_CAUSAL, _WINDOW, _PACKED = (
    "causal_mask_function",
    "sliding_window_overlay",
    "packed_sequence_mask_function",
)
_BANDED = {_CAUSAL, _WINDOW, _PACKED, "and_masks", "remap_positions_for_packed_sequence"}


class Band:
    """A causal mask over the tokens of one forward pass. The layers share what it works out."""

    ndim = 4  # `generate` hands a finished mask back, and transformers asks this of it.

    def __init__(self, given: dict[str, Any], window: int | None, documents: Any) -> None:
        """`documents` numbers those that transformers has found, as [batch, tokens]."""
        self.given, self.window, self.documents = given, window, documents
        self.counted = decoder.counts_positions()
        self.options: dict[str, Any] | None = None

    def _starts(self, real: Any, positions: Any) -> Tensor | None:
        """Unlike transformers, it finds documents beside a mask or a cache too."""
        batch, tokens = self.given["batch_size"], self.given["q_length"]
        if self.documents is not None:
            first = self.documents != self.documents.roll(1, 1)
        elif self.counted or positions is None or positions.shape[1:] != (tokens,):
            return None
        else:
            first = (positions == 0) | (positions < positions.roll(1, 1))
            first = first if real is None else first & real & real.roll(1, 1)
        first = pad(first.expand(batch, -1)[:, 1:], (1, 0), value=True)
        starts = pad(first.flatten(), (0, 1), value=True).nonzero()[:, 0]
        return starts if len(starts) > batch + 1 else None

    @torch.compiler.disable
    def settle(self, starts: Tensor | None, positions: Tensor | None) -> dict[str, Any]:
        """The options for `sf.attention`, from arguments that only a layer gets."""
        real, tokens = self.given.get("attention_mask"), self.given["q_length"]
        real = real if real is None else pad(real, (0, tokens - real.shape[1]))
        real = None if real is None or real.all() else real
        options: dict[str, Any] = dict(causal=True, window=self.window and (self.window - 1, 0))
        if (starts := self._starts(real, positions) if starts is None else starts) is not None:
            options.update(layout="thd", cu_seqlens_q=starts)
            real = real if real is None else real.reshape(1, -1)
        elif real is not None and (real[:, 1:] <= real[:, :-1]).all():
            # Padding on the right is no key, but is still a query.
            rows = torch.arange(len(real) + 1, device=real.device) * tokens
            keys = pad(real.sum(1).cumsum(0), (1, 0))
            options.update(causal="top_left", cu_seqlens_q=rows, cu_seqlens_kv=keys)
            real = None
        if real is not None:
            options["mask"] = ~real[:, None, None]
        self.options = options
        return options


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
    return Band(given, *(parts.get(name, [None])[0] for name in (_WINDOW, _PACKED)))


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
    banded = isinstance(attention_mask, Band)
    if banded and s_aux is None and max(query.shape[3], value.shape[3]) > LARGEST_HEAD:
        banded, attention_mask = False, sdpa_mask(**attention_mask.given)
    if banded:
        found = given.get("cu_seq_lens_q"), given.get("position_ids")
        options = attention_mask.options or attention_mask.settle(*found)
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
