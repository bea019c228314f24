"""TransformerEngine's softmax module."""

from collections.abc import Callable

import torch
from torch import Tensor

from steadfuse.nn.choices import MASK_TYPES, one_of
from steadfuse.ops.softmax.checks import check_mask, check_scores
from steadfuse.ops.softmax.ops import softmax


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scales, masks and takes the softmax of attention scores of any shape.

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
        one_of("attn_mask_type", attn_mask_type, MASK_TYPES)
        check_scores("inp", inp, 4, "[batch, heads, queries, keys]")
        causal = MASK_TYPES[attn_mask_type]
        if attn_mask_type == "no_mask":
            mask = None
        elif attn_mask_type == "padding_causal_bottom_right" and _may_move_triangle(mask, inp):
            assert mask is not None
            mask, causal = _with_padded_triangle(mask, inp), False
        return softmax(inp, 1.0 if scale is None else scale, mask=mask, causal=causal)


def _may_move_triangle(mask: Tensor | None, inp: Tensor) -> bool:
    if not isinstance(mask, Tensor) or inp.numel() == 0:
        return False
    check_mask(mask, inp)
    # In self-attention, the padding of the keys is that of the queries too, and the reverse.
    return inp.shape[-2] != inp.shape[-1] or mask.shape[-2:] == inp.shape[-2:]


def _with_padded_triangle(mask: Tensor, inp: Tensor) -> Tensor:
    """Adds each sequence's own triangle: its last real query sees its last real key."""
    n_queries, n_keys = inp.shape[-2:]
    queries = torch.arange(n_queries, device=mask.device)[:, None]
    keys = torch.arange(n_keys, device=mask.device)
    mask = torch.atleast_2d(mask.bool())
    last_query = (queries * ~mask.all(-1, keepdim=True)).amax(-2, keepdim=True)
    last_key = (keys * ~mask.all(-2, keepdim=True)).amax(-1, keepdim=True)
    shift = last_key - last_query
    if n_queries == n_keys:  # Self-attention's key mask may come expanded.
        shift = shift.clamp(min=0)
    return mask | (keys > queries + shift)
