"""A small GPT learns to predict the next byte: `python -m examples.train_gpt`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cuflash
from examples.training import Batch, compare


def ours(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    return cuflash.attention(q, k, v, causal=True)


def theirs(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
    q, k, v = (array.transpose(1, 2) for array in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def task(excerpts: Tensor, generator: torch.Generator) -> Batch:
    return Batch(excerpts[:, :-1], excerpts[:, 1:])


if __name__ == "__main__":
    compare(task, ours, theirs)
