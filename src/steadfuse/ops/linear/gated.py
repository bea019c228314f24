"""Two linear layers and their SwiGLU, whose result and gradients are never written in 16 bits."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.linear import ops
from steadfuse.ops.linear.accumulation import refuse_second_derivative
from steadfuse.ops.linear.ops import CastInput, Saved, Settings
from steadfuse.ops.quant.planned import Results
from steadfuse.ops.quant.recipes import GRADIENT, INPUT
from steadfuse.ops.swiglu import casting
from steadfuse.ops.swiglu.form import PLAIN, gate_of

GATE = gate_of(PLAIN)
_SAVED = len(Saved._fields)


class _Gated(torch.autograd.Function):
    """Its first result has one element of memory, and is there for the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        xq: Results,
        dtype: torch.dtype,
        settings: tuple[Settings, ...],
        amaxes: tuple[Any, ...],
        needs: tuple[bool, ...],
    ) -> Any:
        need_x, need_weights, columnwise = needs
        z, saved = [], []
        for i, weight in enumerate((gate_weight, up_weight)):
            layer = (settings[i], amaxes[i], None, (need_x, need_weights))
            y, kept = ops.forward_product(xq, x.shape[0], weight, None, dtype, *layer)
            z.append(y)
            saved += list(kept)
        ctx.save_for_backward(*z, *saved)
        ctx.settings, ctx.needs = settings, (need_x, need_weights)
        ctx.features, ctx.dtypes = x.shape[1], (x.dtype, gate_weight.dtype)
        cast, amax = settings[2].casts[INPUT], ops.of_role(amaxes[2], INPUT)
        h = casting.activation((z[0], z[1]), (None, None), GATE, cast, amax, columnwise)
        made = (h.data, h.scales, h.columnwise_data, h.amax)
        ctx.mark_non_differentiable(*made)
        ctx.set_materialize_grads(False)
        return z[0].new_empty_strided(z[0].shape, (0, 0)), *made

    @staticmethod
    def backward(ctx: Any, dh: Tensor, *_: Any) -> Any:
        refuse_second_derivative()
        gate, up, *saved = ctx.saved_tensors
        amaxes = [ops.of_role(ops.history(ctx.settings[i]), GRADIENT) for i in (0, 1)]
        job = casting.Job(
            gate,
            up,
            dh,
            z_amax=amaxes[0],
            up_amax=amaxes[1],
            rowwise=ctx.needs[0],
            columnwise=ctx.needs[1],
        )
        casts = casting.gradients(job, GATE, ctx.settings[0].casts[GRADIENT])[:2]
        form = ((*gate.shape, ctx.features), ctx.dtypes, ctx.needs)
        (dx, d_gate), (other, d_up) = (
            ops.backward_products(
                casts[i], Saved(*saved[_SAVED * i : _SAVED * (i + 1)]), ctx.settings[i], *form
            )
            for i in (0, 1)
        )
        return dx if dx is None else dx.add_(other), d_gate, d_up, *[None] * 5


def gated_input(
    x: CastInput, weights: tuple[Tensor, Tensor, Tensor], settings: tuple[Settings, ...]
) -> CastInput:
    """The last of three layers' input: swiglu of the first two's results. They have one recipe that
    `casting.is_fused` takes, and no biases, and the first two both train or are both frozen."""
    training = torch.is_grad_enabled()
    need_x, need_weights, trains = (training and t.requires_grad for t in (x.source, *weights[1:]))
    before = need_x or need_weights
    amaxes = [
        ops.amaxes_for_forward(s, t)
        for s, t in zip(settings, (before, before, before or trains), strict=True)
    ]
    form = (
        ops.output_dtype(x.source, weights[0]),
        settings,
        amaxes,
        (need_x, need_weights, trains),
    )
    h, data, scales, turned, amax = _Gated.apply(
        ops.as_rows(x.source), *weights[:2], x.usages, *form
    )
    usages = Results(data, scales, turned, scales, amax, amax, amax)
    return CastInput(h.view(*x.shape[:-1], h.shape[1]), usages, settings[2].casts[INPUT])
