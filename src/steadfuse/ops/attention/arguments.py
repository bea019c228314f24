"""From the arguments of `steadfuse.attention` to a problem, and to the selector's request."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from steadfuse.ops.attention.checks import check_layout
from steadfuse.ops.attention.problem import LAYOUTS, THD, UNBOUNDED, Problem, sizes_of
from steadfuse.ops.attention.selection import ROUND_LENGTH, Request
from steadfuse.ops.softmax.checks import not_a_tensor
from steadfuse.runtime.autograd import constant

_TENSORS = [(Problem._fields.index(name), name) for name in Problem._fields[9:17]]
_SMALL = 1 << 33  # Multiply-adds in Q K^T, were every key visible


@constant
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


@constant  # Traced by torch.compile, is_exporting is true there too.
def _is_transformed() -> bool:
    return torch.compiler.is_exporting() or _are_functorch_transforms_active()


def layout_code(name: str, layout: Any) -> int:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"{name} must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    return LAYOUTS[layout]


def _window_end(end: Any) -> Any:
    if end is None or isinstance(end, (int, torch.SymInt)):
        return UNBOUNDED if end is None else end
    return operator.index(end)


def band(causal: Any, window: Any, diagonal: Any) -> tuple[int, int, bool]:
    """(left, right, top_left)"""
    if isinstance(causal, Tensor) or causal not in (False, True, "bottom_right", "top_left"):
        raise ValueError(f"causal must be a bool, 'bottom_right' or 'top_left', got {causal!r}")
    if diagonal not in (None, "bottom_right", "top_left"):
        raise ValueError(f"diagonal must be 'bottom_right' or 'top_left', got {diagonal!r}")
    if isinstance(causal, str):
        if diagonal not in (None, causal):
            raise ValueError(f"causal={causal!r} contradicts diagonal={diagonal!r}")
        diagonal = causal
    left = right = UNBOUNDED
    if window is not None:
        try:
            left, right = [_window_end(end) for end in window]
        except (TypeError, ValueError):
            raise TypeError(f"window must be two integers, (left, right), got {window!r}") from None
        if left < UNBOUNDED or right < UNBOUNDED:
            raise ValueError(f"a window's ends must be 0 or more, or -1 for none, got {window!r}")
    return left, 0 if causal else right, diagonal == "top_left"


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def operands(q: Any, k: Any, v: Any, layout: int) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast they become its dtype, unless they already share one of 16 bits."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise not_a_tensor(name, x)
        check_layout(name, x, layout)
    if not (q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2):
        device = q.device.type
        if _has_autocast(device) and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            q, k, v = [x.to(dtype) if x.is_floating_point() else x for x in (q, k, v)]
    return q, k, v


def check_options(p: Problem) -> None:
    for slot, name in _TENSORS:
        if p[slot] is not None and not isinstance(p[slot], Tensor):
            raise not_a_tensor(name, p[slot])
    if not 0 <= p.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {p.dropout}")
    if p.alibi_slopes is not None and p.alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient: detach it, or pass learned terms as bias")


def request_of(p: Problem, return_lse: bool) -> Request:
    """Lengths are compared only where a vendor could serve: each comparison is a guard for
    `torch.compile`."""
    n = sizes_of(p)
    packed = p.layout == THD
    padded = not packed and (p.cu_seqlens_q is not None or p.cu_seqlens_kv is not None)
    scored = p.mask is not None or p.bias is not None or p.alibi_slopes is not None
    extras = scored or p.dropout > 0 or p.max_logit
    transformed = _is_transformed()
    training = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (p.q, p.k, p.v, p.sink, p.bias)
    )
    window = bool(p.left != UNBOUNDED or p.right > 0)
    surplus, degenerate, round_lengths, small = 0, False, True, False
    if p.q.is_cuda and not (packed or padded or extras or transformed):
        surplus = 0 if n.keys == n.queries else 1 if n.keys > n.queries else -1
        positive = p.scale is None or p.scale > 0
        degenerate = bool(n.batch == 0 or n.queries < 2 or n.keys < 2 or not positive)
        if not window:
            round_lengths = bool(n.queries % ROUND_LENGTH + n.keys % ROUND_LENGTH == 0)
            least = _SMALL if p.sink is None else 4 * _SMALL  # A sink adds host time.
            small = round_lengths and bool(n.batch * n.heads * n.queries * n.keys * n.d_qk < least)
    return Request(
        16 if p.q.dtype.itemsize == 2 else 32,
        n.d_qk,
        n.d_v,
        training,
        torch.are_deterministic_algorithms_enabled(),
        p.sink is not None,
        packed,
        padded,
        bool(p.right == 0),
        window,
        p.top_left,
        surplus,
        extras,
        return_lse,
        degenerate,
        round_lengths,
        small,
        transformed,
    )
