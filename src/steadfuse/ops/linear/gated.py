"""The layers around a SwiGLU, whose result is not kept: the backward pass makes it again."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.linear import ops
from steadfuse.ops.linear.accumulation import refuse_second_derivative
from steadfuse.ops.linear.ops import CastInput, Kept, Settings
from steadfuse.ops.linear.product import wide_product
from steadfuse.ops.quant.planned import Results
from steadfuse.ops.quant.recipes import GRADIENT, INPUT
from steadfuse.ops.swiglu import casting
from steadfuse.ops.swiglu import ops as swiglu
from steadfuse.ops.swiglu.form import PLAIN, gate_of

GATE = gate_of(PLAIN)
_KEPT = len(Kept._fields)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return torch.nn.functional.linear(swiglu.swiglu(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        gate, up, weight = ctx.saved_tensors
        d_gate, d_up, h = swiglu.backward(wide_product(dy, weight, dy.dtype), gate, up, True, *GATE)
        return d_gate, d_up, wide_product(dy.T, h, dy.dtype)


def down_projection(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    """linear(swiglu(gate, up), weight), for a weight that trains."""
    dtype = ops.output_dtype(gate, weight)
    y: Tensor = _Down.apply(*(ops.as_rows(x).to(dtype) for x in (gate, up, weight)))
    return ops.shaped(y, gate)


class _Mlp(torch.autograd.Function):
    """`needs` has x, the first two weights, and the last."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        xq: Results,
        dtype: torch.dtype,
        settings: tuple[Settings, ...],
        amaxes: list[Any],
        needs: tuple[bool, ...],
    ) -> Tensor:
        def layer(i: int, cast: Results, weight: Tensor, wanted: Any) -> tuple[Tensor, Kept]:
            state = (settings[i], amaxes[i], None)
            return ops.forward_product(cast, x.shape[0], weight, None, dtype, *state, wanted)

        gate, first = layer(0, xq, gate_weight, needs[:2])
        up, second = layer(1, xq, up_weight, needs[:2])
        cast, amax = settings[2].casts[INPUT], ops.of_role(amaxes[2], INPUT)
        h = casting.activation((gate, up), (None, None), GATE, cast, amax)
        y, third = layer(2, h, down_weight, (True, False))
        ctx.save_for_backward(gate, up, h.amax, *first, *second, *third)
        ctx.settings, ctx.needs, ctx.features = settings, needs, x.shape[1]
        ctx.dtypes = (x.dtype, gate_weight.dtype), (dtype, down_weight.dtype)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        gate, up, h_amax, *rest = ctx.saved_tensors
        saved = [Kept(*rest[_KEPT * i : _KEPT * (i + 1)]) for i in range(3)]
        (need_x, need_weights, need_down), settings = ctx.needs, ctx.settings
        history, casts = [ops.history(s) for s in settings], settings[2].casts

        dyq = ops.quantize_role(dy, GRADIENT, settings[2], history[2], columnwise=need_down)
        form = (settings[2], (*dy.shape, gate.shape[1]), ctx.dtypes[1])
        dh, _ = ops.backward_products(dyq, saved[2], *form, (True, False))
        job = casting.Job(
            gate,
            up,
            dh,
            z_amax=ops.of_role(history[0], GRADIENT),
            up_amax=ops.of_role(history[1], GRADIENT),
            h_amax=h_amax if history[2] is None else ops.of_role(history[2], INPUT),
            rowwise=need_x,
            columnwise=need_weights,
            h_columnwise=need_down,
            h_fp8=casts[INPUT].fp8,
        )
        d_gate, d_up, h, _ = casting.gradients(job, GATE, casts[GRADIENT])
        d_down = None
        if need_down:
            again = Kept(h.columnwise_data, h.scales, h_amax, None, None, saved[2].weight_amax)
            _, d_down = ops.backward_products(dyq, again, *form, (False, True))

        shared = ((*gate.shape, ctx.features), ctx.dtypes[0], (need_x, need_weights))
        dx, d_gate_weight = ops.backward_products(d_gate, saved[0], settings[0], *shared)
        other, d_up_weight = ops.backward_products(d_up, saved[1], settings[1], *shared)
        return dx.add_(other) if need_x else None, d_gate_weight, d_up_weight, d_down, *[None] * 5


def gated_mlp(
    x: CastInput, weights: tuple[Tensor, Tensor, Tensor], settings: tuple[Settings, ...]
) -> Tensor:
    """Three layers without biases, under one recipe that `casting.is_fused` takes. Neither the
    activation nor its gradients are written in 16 bits.

    The first two both train or are both frozen. If the last trains, so do they or x.
    """
    needs = ops.needs_of(x.source, *weights[1:])
    amaxes = [ops.amaxes_for_forward(s, needs[0] or needs[1]) for s in settings]
    form = (ops.output_dtype(x.source, weights[0]), settings, amaxes, needs)
    y: Tensor = _Mlp.apply(ops.as_rows(x.source), *weights, x.usages, *form)
    return ops.shaped(y, x.source)
