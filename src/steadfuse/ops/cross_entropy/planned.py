"""The planned ops under the loss: from logits to losses and gradients, and the last scaling."""

import math
from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.layout.planning import alignment, contiguous
from steadfuse.ops.quant.planning import matrix
from steadfuse.runtime.plan import Output, Plan, TensorMeta, cdiv
from steadfuse.runtime.registry import OPS

TILE = (4096, 8)  # Logits, warps
_BLOCK = 2048


def _launches(
    plan: Plan,
    logits: TensorMeta,
    target: TensorMeta,
    factors: TensorMeta | None,
    classes: Any,
    ignored: Any,
    smoothing: Any,
) -> None:
    from steadfuse.ops.cross_entropy.kernels import cross_entropy_kernel

    cols, warps = TILE
    plan.launch(
        cross_entropy_kernel,
        logits.shape[:1],
        logits=matrix(logits),
        targets=matrix(target._replace(aligned=False)),
        factors=factors and matrix(factors._replace(aligned=False)),
        loss_ptr=plan.outputs[0],
        n=classes,
        ignored=ignored,
        smoothing=smoothing,
        COLS=cols,
        ALIGN=alignment(logits),
        num_warps=warps,
    )


def _reference(
    logits: Tensor, target: Tensor, factors: Any, classes: int, ignored: int, smoothing: float
) -> Tensor:
    logs, counted = logits[:, :classes].float().log_softmax(1), target != ignored
    at = target.long().clamp(0, classes - 1)[:, None]
    spoilt = torch.where(at[:, 0] == target, 0, torch.nan)
    loss = spoilt - (1 - smoothing) * logs.gather(1, at)[:, 0]
    if smoothing:
        loss -= smoothing * logs.mean(1)
    if factors is not None:
        gradient = (logs.exp() - smoothing / classes).scatter_(1, at, smoothing - 1, reduce="add")
        logits[:, :classes] = gradient * (factors + spoilt).where(counted, 0)[:, None]
    return loss.where(counted, 0)


cross_entropy = OPS.planned(
    "_cross_entropy(Tensor(a!) logits, Tensor target, Tensor? factors, int classes, int ignored, "
    "float smoothing) -> Tensor",
    outputs=lambda logits, *_: [Output(logits.shape[:1], torch.float32)],
    launches=_launches,
    reference=_reference,
    keyed=["classes"],
)


def _scaling(plan: Plan, x: TensorMeta, factor: TensorMeta, _: torch.dtype) -> None:
    from steadfuse.ops.cross_entropy.kernels import scaled_kernel

    n, args = math.prod(x.shape), dict(x_ptr=contiguous(plan, x), factor_ptr=factor, BLOCK=_BLOCK)
    plan.launch(scaled_kernel, (cdiv(n, _BLOCK),), out_ptr=plan.outputs[0], n=n, **args)


# PyTorch takes two passes for this, or one that is three times as slow.
scaled = OPS.planned(
    "_cross_entropy_scaled(Tensor x, Tensor factor, ScalarType dtype) -> Tensor",
    outputs=lambda x, _, dtype: [Output(x.shape, dtype)],
    launches=_scaling,
    reference=lambda x, factor, _: x * factor,
)
