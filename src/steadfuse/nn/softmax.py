"""TransformerEngine's softmax module."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from steadfuse.ops.softmax.checks import check_mask, check_rank
from steadfuse.ops.softmax.ops import softmax

_CAUSAL: dict[str, bool | Literal["top_left"]] = {
    "no_mask": False,
    "padding": False,
    "arbitrary": False,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": True,
    "padding_causal_bottom_right": True,
}


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scales, masks and takes the softmax of attention scores, for every shape in one kernel.

    Both arguments are TransformerEngine's, where they set up its unfused fallback. There is none
    here: `mask_func` is never called, and the arithmetic is always fp32.
    """

    def __init__(
        self,
        mask_func: Callable[[Tensor, Tensor], Tensor] | None = None,
        softmax_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32

    def forward(
        self, inp: Tensor, mask: Tensor | None, attn_mask_type: str, scale: float | None = None
    ) -> Tensor:
        """Takes [batch, heads, queries, keys]. `mask` broadcasts, and True hides.

        "no_mask" ignores the mask. Every causal type applies its triangle as well as the mask.
        """
        if attn_mask_type not in _CAUSAL:
            raise ValueError(
                f"attn_mask_type must be one of {', '.join(_CAUSAL)}, got {attn_mask_type!r}"
            )
        check_rank("inp", inp, 4, "[batch, heads, queries, keys]")
        causal = _CAUSAL[attn_mask_type]
        if attn_mask_type == "no_mask":
            mask = None
        elif attn_mask_type == "padding_causal_bottom_right" and _may_pad_queries(mask, inp):
            assert mask is not None
            mask, causal = _with_padded_triangle(mask, inp), False
        return softmax(inp, 1.0 if scale is None else scale, mask=mask, causal=causal)


def _may_pad_queries(mask: Tensor | None, inp: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.dim() > 1 and mask.shape[-2] > 1 and inp.numel() > 0


def _with_padded_triangle(mask: Tensor, inp: Tensor) -> Tensor:
    """Adds the bottom-right triangle, moved so that the last real query sees the last real key.

    Where a sequence's queries have more padding than its keys, the matrix's own triangle would
    hide keys that TransformerEngine's masks show.
    """
    check_mask(mask, inp)
    n_queries, n_keys = inp.shape[-2:]
    queries = torch.arange(n_queries, device=mask.device)[:, None]
    keys = torch.arange(n_keys, device=mask.device)
    mask = mask.bool()
    last_query = (queries * ~mask.all(-1, keepdim=True)).amax(-2, keepdim=True)
    last_key = (keys * ~mask.all(-2, keepdim=True)).amax(-1, keepdim=True)
    return mask | (keys > queries + (last_key - last_query).clamp(min=n_keys - n_queries))
