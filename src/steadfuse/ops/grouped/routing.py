"""The ops that sort tokens by expert and add their results up again."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.grouped import problem
from steadfuse.ops.layout.planning import contiguous
from steadfuse.ops.quant.planning import matrix, reading
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv, next_power_of_2
from steadfuse.runtime.registry import OPS

_PAIRS = 128  # For each program of the sort
_TILE = 1024


def _plan_route(plan: Plan, index: TensorMeta, weights: TensorMeta, experts: int) -> None:
    from steadfuse.ops.grouped.kernels import routing as kernels

    splits, tokens, rows, scales = plan.outputs
    blocks = cdiv(math.prod(index.shape), _PAIRS)
    counts = plan.scratch((experts + 1, blocks), torch.int32)
    args = dict(counts_ptr=counts, index=matrix(index), n_experts=experts, BLOCK=_PAIRS)
    plan.launch(kernels.count_kernel, (blocks,), **args)
    plan.launch(
        kernels.scan_kernel,
        (experts + 1,),
        counts_ptr=counts,
        splits_ptr=splits,
        n_blocks=blocks,
        BLOCK=_TILE,
    )
    results = dict(splits_ptr=splits, tokens_ptr=tokens, rows_ptr=rows, scales_ptr=scales)
    plan.launch(kernels.place_kernel, (blocks,), weights=matrix(weights), **results, **args)


def _route(index: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, ...]:
    keys = index.flatten().long()
    keys = keys.where((keys >= 0) & (keys < experts), experts)
    order = keys.argsort(stable=True)
    rows = order.argsort().where(keys < experts, -1).view(index.shape)
    splits = keys.bincount(minlength=experts)[:experts]
    return splits, order // max(index.shape[1], 1), rows, weights.flatten()[order]


def _plan_move(spread: bool, plan: Plan, x: TensorMeta, rows: TensorMeta) -> None:
    from steadfuse.ops.grouped.kernels.routing import move_kernel

    (out,), x = plan.outputs, contiguous(plan, x)
    tokens, sorted_rows = (x, out) if spread else (out, x)
    cols = min(512, next_power_of_2(out.shape[1]))
    across = cdiv(out.shape[1], cols)
    plan.launch(
        move_kernel,
        (cdiv(tokens.shape[0], _TILE // cols) * across,),
        tokens=matrix(tokens),
        sorted_ptr=sorted_rows,
        rows_ptr=contiguous(plan, rows),
        across=across,
        SPREAD=spread,
        CHOICES=rows.shape[1],
        ROWS=_TILE // cols,
        COLS=cols,
        ALIGN=reading(out)["ALIGN"],
    )


def _spread(x: Tensor, rows: Tensor) -> Tensor:
    out, (token, choice) = x.new_zeros(rows.numel(), x.shape[1]), (rows >= 0).nonzero().T
    out[rows[token, choice]] = x[token]
    return out


def _combine(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows].where(rows[:, :, None] >= 0, 0).sum(1, dtype=torch.float32)


spread = OPS.planned(  # The rows of skipped choices are left unwritten.
    "_spread(Tensor x, Tensor rows) -> Tensor",
    outputs=problem.spread,
    launches=partial(_plan_move, True),
    reference=_spread,
)
combine = OPS.planned(
    "_combine(Tensor x, Tensor rows) -> Tensor",
    outputs=problem.combine,
    launches=partial(_plan_move, False),
    reference=_combine,
)


def _weights_gradient(ctx: Any, *gradients: Tensor) -> Any:
    (rows,) = ctx.saved_tensors
    return None, combine(gradients[3][:, None], rows.flatten()[:, None]).view(rows.shape), None


route = OPS.planned(
    "_route(Tensor index, Tensor weights, SymInt experts) -> (Tensor, Tensor, Tensor, Tensor)",
    outputs=problem.route,
    launches=_plan_route,
    reference=_route,
    keyed=["experts"],
    gradient=Gradient(lambda ctx, _, results: ctx.save_for_backward(results[2]), _weights_gradient),
)
