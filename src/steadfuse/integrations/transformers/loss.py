"""A language model's loss by `sf.linear_cross_entropy`, with the model's own code around it.

In training with labels, the head returns deferred logits, and the loss takes their operands. A
model that changes its logits first has thereby made them, and gets transformers' loss.
"""

import contextvars
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import ForCausalLMLoss

from steadfuse.integrations.transformers.logits import DeferredLogits, defer
from steadfuse.integrations.transformers.swaps import is_watched, while_set
from steadfuse.ops.cross_entropy.ops import linear_cross_entropy
from steadfuse.ops.linear.ops import output_dtype

_has_labels = contextvars.ContextVar("has_labels", default=False)


def model(base: Any) -> Any:
    noting = while_set(base.forward, _has_labels, lambda _, given: given.get("labels") is not None)

    @functools.wraps(noting)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = noting(self, *args, **kwargs)
        for value in () if torch.compiler.is_compiling() else tree_leaves(output):
            if isinstance(value, DeferredLogits):
                value.keep()
        return output

    return forward


def head(base: Any) -> Any:
    def forward(self: Any, input: Tensor) -> Any:
        trains = not torch.compiler.is_compiling() and _has_labels.get() and torch.is_grad_enabled()
        # With fewer tokens than features, the logits are smaller than a copy of the weight.
        if trains and input.numel() > self.in_features**2 and not is_watched(self):
            return defer(input, self.weight, self.bias, output_dtype(input, self.weight))
        return base.forward(self, input)

    return forward


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Any:
    if not isinstance(logits, DeferredLogits) or logits.operands is None or logits.kept:
        args = (vocab_size, num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(logits, labels, *args, **others)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    x, weight, bias = logits.operands
    target = shift_labels.to(x.device).reshape(x.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = linear_cross_entropy(
        x, weight, target, bias, ignore_index=ignore_index, reduction=reduction
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch
