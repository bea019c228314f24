"""The four planned ops under every softmax, and their derivatives."""

from typing import Any

from torch import Tensor

from steadfuse.ops.softmax import checks, planning, reference
from steadfuse.ops.softmax.triangle import NONE
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.registry import OPS


def _save(ctx: Any, args: tuple[Any, ...], y: Tensor) -> None:
    ctx.save_for_backward(y)
    ctx.settings = args[1:3]


def _gradient(ctx: Any, dy: Tensor) -> Any:
    return backward(dy, *ctx.saved_tensors, *ctx.settings), None, None, None


def _save_with_sink(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs)
    ctx.settings = args[1:3]


def _gradient_with_sink(ctx: Any, dy: Tensor | None, _: None) -> Any:
    y, sink_prob = ctx.saved_tensors
    dx, dsink = (None, None) if dy is None else _sink_backward(dy, y, *ctx.settings, sink_prob)
    return dx, None, None, None, dsink  # Autograd rounds dsink to the sink's dtype.


def _save_backward(ctx: Any, args: tuple[Any, ...], _: Any) -> None:
    ctx.save_for_backward(*args[:2], *args[4:])
    ctx.settings = (*args, NONE)[2:4]


def _second_gradient(ctx: Any, ddx: Tensor, ddsink: Tensor | None = None) -> Any:
    """Rarely wanted, so it is plain PyTorch."""
    dy, y, *sink_prob = ctx.saved_tensors
    grads = reference.second_derivative(ddx, ddsink, dy, y, *ctx.settings, *sink_prob)
    return *grads, None, None, None


forward = OPS.planned(
    "_softmax(Tensor x, float scale, int triangle=0, Tensor? mask=None) -> Tensor",
    outputs=checks.forward,
    launches=planning.forward,
    reference=reference.forward,
    keyed=["triangle"],
    gradient=Gradient(_save, _gradient),
)
backward = OPS.planned(
    "_softmax_backward(Tensor dy, Tensor y, float scale, int triangle=0) -> Tensor",
    outputs=checks.backward,
    launches=planning.backward,
    reference=reference.backward,
    keyed=["triangle"],
    gradient=Gradient(_save_backward, _second_gradient),
)
sink_forward = OPS.planned(
    "_sink_softmax(Tensor x, float scale, int triangle, Tensor? mask, Tensor sink)"
    " -> (Tensor, Tensor)",
    outputs=checks.sink_forward,
    launches=planning.forward,
    reference=reference.sink_forward,
    keyed=["triangle"],
    gradient=Gradient(_save_with_sink, _gradient_with_sink),
)
_sink_backward = OPS.planned(
    "_sink_softmax_backward(Tensor dy, Tensor y, float scale, int triangle, Tensor sink_prob)"
    " -> (Tensor, Tensor)",
    outputs=checks.sink_backward,
    launches=planning.backward,
    reference=reference.sink_backward,
    keyed=["triangle"],
    gradient=Gradient(_save_backward, _second_gradient),
)
