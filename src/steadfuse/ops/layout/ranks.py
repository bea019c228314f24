"""Ops on rows take tensors of up to four dimensions, since that is what the copies do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def call_in_four_dimensions(op: Callable[..., Any], x: Tensor, twin: Any, *args: Any) -> Any:
    """`twin` is None or like x. A result that has a row for each of x's gets x's shape back."""
    if x.dim() <= 4 or (twin is not None and twin.shape != x.shape):  # The op refuses the latter.
        return op(x, twin, *args)

    def restored(result: Tensor) -> Tensor:
        return result.view(*x.shape[:-1], result.shape[-1]) if result.dim() == 4 else result

    results = op(x.flatten(0, -4), None if twin is None else twin.flatten(0, -4), *args)
    return restored(results) if isinstance(results, Tensor) else tuple(map(restored, results))
