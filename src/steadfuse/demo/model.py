"""A byte-level GPT, in three forms that compute the same function."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadfuse.ops.softmax.ops import softmax

VOCABULARY = 256


class Form(enum.Enum):
    FUSED = "steadfuse"
    PLAIN = "plain PyTorch"
    SDPA = "PyTorch SDPA"  # Never stores the scores, so it runs no separate softmax.


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    batch: int


class Attention(nn.Module):
    future: Tensor

    def __init__(self, size: Size, form: Form) -> None:
        super().__init__()
        self.heads = size.heads
        self.form = form
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)
        future = torch.ones(size.context, size.context, dtype=torch.bool).triu(1)
        self.register_buffer("future", future, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scale = q.shape[-1] ** -0.5
        if self.form is Form.FUSED:
            mixed = softmax(q @ k.mT, scale, causal=True) @ v
        elif self.form is Form.PLAIN:
            scores = ((q * scale) @ k.mT).masked_fill_(self.future, -torch.inf)
            # With a dtype, autocast does not widen the result to fp32.
            mixed = scores.softmax(-1, dtype=scores.dtype) @ v
        else:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, size: Size, form: Form) -> None:
        super().__init__()
        width = size.width
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(size, form))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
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
            *(Block(size, form) for _ in range(size.layers)),
            nn.LayerNorm(size.width),
            nn.Linear(size.width, VOCABULARY),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each of [batch, context + 1] tokens from those before it."""
        logits = self.layers(self.embedding(tokens[:, :-1]) + self.positions)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
