"""The four planned ops under every softmax, and their derivatives.

Each name below that is public takes the arguments of its op, and records autograd when needed.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from steadfuse.ops.softmax import checks, planning, reference
from steadfuse.ops.softmax.triangle import NONE
from steadfuse.runtime.autograd import differentiable
from steadfuse.runtime.registry import OPS

_forward = OPS.planned(
    "_softmax(Tensor x, float scale, int triangle=0, Tensor? mask=None) -> Tensor",
    outputs=checks.forward,
    launches=planning.forward,
    reference=reference.forward,
    keyed=["triangle"],
)
_backward = OPS.planned(
    "_softmax_backward(Tensor dy, Tensor y, float scale, int triangle=0) -> Tensor",
    outputs=checks.backward,
    launches=planning.backward,
    reference=reference.backward,
    keyed=["triangle"],
)
_sink_forward = OPS.planned(
    "_sink_softmax(Tensor x, float scale, int triangle, Tensor? mask, Tensor sink)"
    " -> (Tensor, Tensor)",
    outputs=checks.sink_forward,
    launches=planning.forward,
    reference=reference.sink_forward,
    keyed=["triangle"],
)
_sink_backward = OPS.planned(
    "_sink_softmax_backward(Tensor dy, Tensor y, float scale, int triangle, Tensor sink_prob)"
    " -> (Tensor, Tensor)",
    outputs=checks.sink_backward,
    launches=planning.backward,
    reference=reference.sink_backward,
    keyed=["triangle"],
)


class FusedSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        y = _forward(*args)
        ctx.save_for_backward(y)
        ctx.settings = args[1:3]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward(dy, *ctx.saved_tensors, *ctx.settings), None, None, None


class FusedSinkSoftmax(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: float, triangle: int, mask: Tensor | None, sink: Tensor
    ) -> Any:
        y, sink_prob = _sink_forward(x, scale, triangle, mask, sink)
        ctx.save_for_backward(y, sink_prob)
        ctx.settings = scale, triangle
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        y, sink_prob = ctx.saved_tensors
        dx, dsink = _differentiable_sink_backward(dy, y, *ctx.settings, sink_prob)
        return dx, None, None, None, dsink  # Autograd rounds dsink to the sink's dtype.


class FusedSoftmaxGradient(Function):
    """Either backward op. Its own derivative is rarely wanted, and is plain PyTorch."""

    @staticmethod
    def forward(
        ctx: Any, dy: Tensor, y: Tensor, scale: float, triangle: int = NONE, *sink_prob: Tensor
    ) -> Any:
        ctx.save_for_backward(dy, y, *sink_prob)
        ctx.settings = scale, triangle
        return (_sink_backward if sink_prob else _backward)(dy, y, scale, triangle, *sink_prob)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor, ddsink: Tensor | None = None) -> Any:
        dy, y, *sink_prob = ctx.saved_tensors
        grads = reference.second_derivative(ddx, ddsink, dy, y, *ctx.settings, *sink_prob)
        return *grads, None, None, *[None] * len(sink_prob)


forward = differentiable(_forward, FusedSoftmax)
backward = differentiable(_backward, FusedSoftmaxGradient)
sink_forward = differentiable(lambda *args: _sink_forward(*args)[0], FusedSinkSoftmax)
_differentiable_sink_backward = differentiable(_sink_backward, FusedSoftmaxGradient)
