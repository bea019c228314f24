"""`steadfuse.softmax`, and the eight ops that TransformerEngine and apex export."""

import numbers
from typing import Any, Literal

import torch
from torch import Tensor

from steadfuse.ops.softmax import checks, planned
from steadfuse.ops.softmax.triangle import BOTTOM_RIGHT, NONE, TOP_LEFT
from steadfuse.runtime.registry import OPS

_TRIANGLES = {False: NONE, True: BOTTOM_RIGHT, "bottom_right": BOTTOM_RIGHT, "top_left": TOP_LEFT}


def softmax(
    x: Tensor,
    scale: float | Tensor = 1.0,
    *,
    mask: Tensor | None = None,
    causal: bool | Literal["bottom_right", "top_left"] = False,
    sink: Tensor | None = None,
) -> Tensor:
    """The softmax of `scale * x` over the last dimension, computed in fp32 and rounded once.

    With z = scale * x, y_j = exp(z_j) / (exp(sink) + sum of exp(z_k) over the visible k). Hidden
    entries are exactly zero, as is a row with nothing visible. Backward saves y, and with a sink
    one fp32 value for each row.

    Args:
        x: float16, bfloat16 or float32 scores, in any layout.
        scale: A number, or a tensor of one value. A tensor that is learned, on a GPU or being
            compiled is applied in a pass of its own.
        mask: bool or uint8, broadcastable to `x`. True, or any nonzero byte, hides.
        causal: Hides later keys in x's [..., queries, keys]. With True or "bottom_right" the last
            query sees every key; with "top_left" the first query sees the first key alone.
        sink: One logit for each head of x's [batch, heads, queries, keys]. It is not scaled.

    Returns:
        A new contiguous tensor of x's shape and dtype.
    """
    if not isinstance(x, Tensor):
        raise checks.not_a_tensor("x", x)
    if mask is not None and not isinstance(mask, Tensor):
        raise checks.not_a_tensor("mask", mask)
    if sink is not None and not isinstance(sink, Tensor):
        raise checks.not_a_tensor("sink", sink)
    try:
        triangle = _TRIANGLES[causal]
    except (KeyError, TypeError):
        message = f"causal must be a bool, 'bottom_right' or 'top_left', got {causal!r}"
        raise ValueError(message) from None
    if type(scale) is float:
        return _softmax(x, scale, triangle, mask, sink)  # type: ignore[no-any-return]
    return _scaled_by_other(x, scale, triangle, mask, sink)  # type: ignore[no-any-return]


def _scaled_by_other(x: Tensor, scale: Any, *rest: Any) -> Any:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must be one value, got shape {list(scale.shape)}")
        if scale.requires_grad or not scale.is_cpu or torch.compiler.is_compiling():
            # Reading it would lose its gradient, wait for the GPU or break the graph.
            checks.check_float("x", x)
            return _softmax(x.float() * scale.reshape(()), 1.0, *rest).to(x.dtype)
    elif not isinstance(scale, (numbers.Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"scale must be a number, got {scale!r}")
    return _softmax(x, float(scale), *rest)


def _softmax(
    x: Tensor, scale: float, triangle: int, mask: Tensor | None, sink: Tensor | None
) -> Any:
    if sink is not None:
        return planned.sink_forward(x, scale, triangle, mask, sink)[0]
    if mask is not None:
        return planned.forward(x, scale, triangle, mask)
    # Each argument that is left to its default saves a twentieth of the call's host time.
    return planned.forward(x, scale, triangle) if triangle else planned.forward(x, scale)


def _define_pair(name: str, triangle: int, *, masked: bool = False, square: bool = False) -> None:
    rank, form = (3, "[matrices, n, n]") if square else (4, "[batch, heads, queries, keys]")

    def check(argument: str, x: Tensor) -> None:
        checks.check_scores(argument, x, rank, form)
        if square and x.shape[1] != x.shape[2]:
            raise ValueError(f"{argument} must be square, {form}, got shape {list(x.shape)}")

    def forward(x: Tensor, scale: float, mask: Tensor | None = None) -> Any:
        check("input", x)
        return _softmax(x, scale, triangle, mask, None)

    def masked_forward(x: Tensor, mask: Tensor | None, scale: float) -> Any:
        if mask is None:
            raise checks.not_a_tensor("mask", mask)
        return forward(x, scale, mask)

    def backward(dy: Tensor, y: Tensor, scale: float) -> Any:
        check("softmax_results", y)
        check("output_grad", dy)
        checks.check_alike("output_grad", dy, "softmax_results", y)
        return planned.backward(dy, y, scale, triangle)

    inputs = "Tensor input, Tensor mask" if masked else "Tensor input"
    OPS.composite(
        f"{name}_forward({inputs}, float scale_factor) -> Tensor",
        masked_forward if masked else forward,
    )
    inputs = "Tensor output_grad, Tensor softmax_results"
    OPS.composite(f"{name}_backward({inputs}, float scale_factor) -> Tensor", backward)


_define_pair("scaled_softmax", NONE)
_define_pair("scaled_masked_softmax", NONE, masked=True)
_define_pair("scaled_upper_triang_masked_softmax", BOTTOM_RIGHT, square=True)
_define_pair("scaled_aligned_causal_masked_softmax", BOTTOM_RIGHT)
