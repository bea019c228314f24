"""Works through the tokens a chunk at a time: logits, losses, and both gradients' products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadfuse.ops.cross_entropy.planned import cross_entropy
from steadfuse.ops.layout.planning import VECTOR
from steadfuse.ops.linear.product import add_wide_product
from steadfuse.runtime.plan import cdiv, round_up
from steadfuse.runtime.registry import OPS

# Each chunk reads and writes the weight's gradient, which shorter ones would wait for.
MOST_TOKENS = 4096
MOST_LOGITS = 3 << 27


def chunk_size(tokens: int, classes: int) -> int:
    most = max(1, min(MOST_TOKENS, MOST_LOGITS // classes))
    return min(most, round_up(cdiv(tokens, cdiv(tokens, most) or 1), 128) or 1)


def _results(x: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The losses, and the gradients of x, the weight and the bias if they are needed."""
    shapes = (x.shape[:1], x.shape, weight.shape, weight.shape[:1])
    pairs = zip(shapes, (True, *args[-3:]), strict=True)
    return tuple(
        [x.new_empty(shape if need else (0,), dtype=torch.float32) for shape, need in pairs]
    )


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    factors: Tensor | None,
    ignored: int,
    smoothing: float,
    *needs: bool,
) -> tuple[Tensor, ...]:
    (tokens, _), classes = x.shape, len(weight)
    # With an odd number of classes, cuBLAS takes four times as long.
    if extra := round_up(classes, VECTOR) - classes:
        weight = pad(weight, (0, 0, 0, extra))
        bias = None if bias is None else pad(bias, (0, extra))
    loss, dx, dw, db = _results(x, weight, *needs)
    db.zero_()
    if not tokens:
        dw.zero_()
    size = chunk_size(tokens, classes)
    buffer = x.new_empty(min(size, tokens), len(weight))
    for start in range(0, tokens, size):
        part = slice(start, start + size)
        rows = x[part]
        logits = buffer[: len(rows)]
        if bias is None:
            torch.mm(rows, weight.T, out=logits)
        else:
            torch.addmm(bias, rows, weight.T, out=logits)
        scale = None if factors is None else factors[part]
        loss[part] = cross_entropy(logits, target[part], scale, classes, ignored, smoothing)
        if needs[0]:
            add_wide_product(dx[part], logits, weight, overwrite=True)
        if needs[1]:
            add_wide_product(dw, logits.T, rows, overwrite=start == 0)
        if needs[2]:
            db += logits.sum(0, dtype=torch.float32)
    return loss, dx, dw[:classes], db[:classes]


run = OPS.opaque(
    "_linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? factors, "
    "int ignored, float smoothing, bool need_x, bool need_weight, bool need_bias)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _results,
)
