"""What apex's four softmax modules share. Their callers wrap them in an autograd function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def binding(op: str) -> Callable[..., Tensor]:
    """One of the eight ops. Its last argument, the scale, may be a tensor of one value."""
    function = getattr(torch.ops.steadfuse, op)

    def call(*args: Any) -> Tensor:
        *tensors, scale = args
        with torch.no_grad():
            return function(*tensors, float(scale))  # type: ignore[no-any-return]

    call.__name__ = call.__qualname__ = op
    return call
