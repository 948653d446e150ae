"""A small transformer over bytes, whose attention is a function that the caller supplies."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

HEAD_SIZE = 64
MASK_TOKEN = 256
VOCABULARY = 264  # the bytes and the mask token, rounded up for the sake of the matrix products

# Takes q, k and v as (batch, tokens, heads, HEAD_SIZE), and each sequence's length, or None if none is padded.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Transformer(nn.Module):
    def __init__(self, attention: Attention, layers: int, heads: int, context: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(attention, width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        # Rotary positions: with them, attention finds the neighbouring bytes within a short run.
        angles = torch.arange(context)[:, None, None, None] * 1000.0 ** -torch.linspace(0, 1, HEAD_SIZE // 2)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens: Tensor, lengths: Tensor | None) -> Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, self.turns, lengths)
        return self.head(hidden)


class Block(nn.Module):
    def __init__(self, attention: Attention, width: int) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, turns: Tensor, lengths: Tensor | None) -> Tensor:
        qk, v = self.to_qkv(hidden).unflatten(-1, (3, -1, HEAD_SIZE)).split((2, 1), dim=2)
        q, k = rotate(qk, turns).unbind(2)
        hidden = hidden + self.from_heads(self.attention(q, k, v.squeeze(2), lengths).flatten(2))
        return hidden + self.perceptron(hidden)


def rotate(channels: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(channels.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(channels.dtype)
