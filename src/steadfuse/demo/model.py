"""A byte-level GPT, in three forms that compute the same function."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadfuse.nn import Linear
from steadfuse.ops.attention.ops import attention
from steadfuse.ops.attention.packing import split_packed
from steadfuse.quant import Recipe

VOCABULARY = 256
_EXTRA_KEYS = 16  # The last is the sink. The others are hidden, and keep the rows aligned.


class Form(enum.Enum):
    FUSED = "steadfuse"
    PLAIN = "plain PyTorch"
    SDPA = "PyTorch SDPA"


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    window: int
    batch: int


class Attention(nn.Module):
    """Causal, with a learned sink for each head, and a window in every other layer."""

    mask: Tensor

    def __init__(self, size: Size, form: Form, layer: int) -> None:
        super().__init__()
        self.heads = size.heads
        self.form = form
        self.qkv = Linear(size.width, 3 * size.width)
        self.out = Linear(size.width, size.width)
        self.sink = nn.Parameter(torch.zeros(size.heads))
        self.window = (-1 if layer % 2 else size.window - 1, 0)
        behind = torch.arange(size.context)[:, None] - torch.arange(size.context)
        hidden = (behind < 0) | (behind >= (size.context if layer % 2 else size.window))
        hidden = nn.functional.pad(hidden, (0, _EXTRA_KEYS), value=True)
        self.register_buffer("mask", torch.where(hidden, -torch.inf, 0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = split_packed(
            self.qkv(x).unflatten(-1, (3 * self.heads, -1)), [self.heads] * 3, -2
        )
        if self.form is Form.FUSED:
            mixed = attention(q, k, v, causal=True, window=self.window, sink=self.sink)
        else:
            mixed = self._unfused(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)
        return self.out(mixed.flatten(2))  # type: ignore[no-any-return]

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The sink is the score of one more key, whose value is zero."""
        k, v = (nn.functional.pad(x, (0, 0, 0, _EXTRA_KEYS)) for x in (k, v))
        bias = self._bias(q.dtype)
        if self.form is Form.SDPA:
            return nn.functional.scaled_dot_product_attention(q, k, v, bias[None])
        scores: Tensor = (q * q.shape[-1] ** -0.5) @ k.mT + bias
        # With a dtype, autocast does not widen the result to fp32.
        return scores.softmax(-1, dtype=scores.dtype) @ v

    def _bias(self, dtype: torch.dtype) -> Tensor:
        bias = self.mask.to(dtype).repeat(self.heads, 1, 1)
        bias[..., -1] = self.sink[:, None]
        return bias


class Block(nn.Module):
    def __init__(self, size: Size, form: Form, layer: int) -> None:
        super().__init__()
        width = size.width
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(size, form, layer))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)  # type: ignore[no-any-return]


class GPT(nn.Module):
    def __init__(self, size: Size, form: Form) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(0.1 * torch.randn(size.context, size.width))
        self.layers = nn.Sequential(
            *(Block(size, form, layer) for layer in range(size.layers)),
            nn.LayerNorm(size.width),
            nn.Linear(size.width, VOCABULARY),
        )

    def set_recipe(self, recipe: Recipe | None) -> None:
        """For the blocks' linear layers. The output layer keeps its precision."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.recipe = recipe

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each of [batch, context + 1] tokens from those before it."""
        logits = self.layers(self.embedding(tokens[:, :-1]) + self.positions)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
