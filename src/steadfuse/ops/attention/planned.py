"""The planned ops of attention, and their derivative."""

from typing import Any

from torch import Tensor

from steadfuse.ops.attention import checks, packing, planning, reference
from steadfuse.ops.attention.problem import KEYED, SCHEMA, Problem
from steadfuse.runtime.autograd import Gradient, is_recorded
from steadfuse.runtime.registry import OPS

_SINK, _BIAS = Problem._fields.index("sink"), Problem._fields.index("bias")
_BACKWARD = (
    f"Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor details, bool bias_grad, {SCHEMA}"
)


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(outputs[2])
    ctx.set_materialize_grads(False)
    ctx.slots = [slot for slot, arg in enumerate(args) if isinstance(arg, Tensor)]
    ctx.settings = [None if isinstance(arg, Tensor) else arg for arg in args]
    ctx.save_for_backward(*outputs, *[args[slot] for slot in ctx.slots])


def _gradient(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> Any:
    out, lse, details, *tensors = ctx.saved_tensors
    args = list(ctx.settings)
    for slot, tensor in zip(ctx.slots, tensors, strict=True):
        args[slot] = tensor
    bias_grad = _BIAS in ctx.slots and ctx.needs_input_grad[_BIAS]
    if dout is None:
        dout = out.new_zeros(()).expand_as(out)
    inputs = (dout, dlse, out, lse, details, bias_grad, *args)

    packed = None if is_recorded() else packing.empty_like_packed(*args[:3])
    if packed is None:
        *qkv, dsink, dbias = _backward(*inputs)
    else:
        qkv, (dsink, dbias) = packed, _backward_into(*packed, *inputs)
    gradients: list[Tensor | None] = [*qkv, *[None] * (len(args) - 3)]
    if _SINK in ctx.slots:
        gradients[_SINK] = dsink
    if bias_grad:
        gradients[_BIAS] = dbias.sum_to_size(args[_BIAS].shape)
    return tuple(gradients)


forward = OPS.planned(
    f"_attention({SCHEMA}) -> (Tensor, Tensor, Tensor)",
    outputs=checks.forward,
    launches=planning.forward,
    reference=reference.forward,
    keyed=KEYED,
    gradient=Gradient(_save, _gradient),
)
SIGNATURE = OPS.planners["_attention"].signature
_backward = OPS.planned(
    f"_attention_backward({_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    outputs=checks.backward,
    launches=planning.backward,
    reference=reference.backward,
    keyed=KEYED,
)
_backward_into = OPS.planned(
    f"_attention_backward_into(Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, {_BACKWARD})"
    " -> (Tensor, Tensor)",
    outputs=checks.backward_into,
    launches=planning.backward_into,
    reference=reference.backward_into,
    keyed=KEYED,
)
add_sink = OPS.planned(
    "_add_sink(Tensor out, Tensor lse, Tensor sink) -> (Tensor, Tensor)",
    outputs=checks.add_sink,
    launches=planning.add_sink,
    reference=reference.add_sink,
)
sink_gradient = OPS.planned(
    "_sink_gradient(Tensor dout, Tensor out, Tensor lse, Tensor sink) -> Tensor",
    outputs=checks.sink_gradient,
    launches=planning.sink_gradient,
    reference=reference.sink_gradient,
)
