"""A small BERT learns to fill in hidden bytes, on padded batches and with dropout: `python -m examples.train_bert`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cuflash
from examples.model import MASK_TOKEN
from examples.training import IGNORED, Batch, compare

DROPOUT = 0.1
HIDDEN_SHARE = 0.15


def ours(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    return cuflash.attention(q, k, v, kv_lens=lengths, dropout=DROPOUT)


def theirs(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    visible = torch.arange(k.shape[1], device=k.device) < lengths[:, None, None, None]
    q, k, v = (array.transpose(1, 2) for array in (q, k, v))
    return scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=DROPOUT).transpose(1, 2)


def task(excerpts: Tensor, generator: torch.Generator) -> Batch:
    """Keeps from a quarter to all of each excerpt. The padding counts among the tokens a second."""
    text = excerpts[:, :-1]
    (batch, context), device = text.shape, text.device
    lengths = torch.randint(context // 4 + 1, context + 1, (batch,), device=device, generator=generator)
    real = torch.arange(context, device=device) < lengths[:, None]
    hidden = real & (torch.rand(text.shape, device=device, generator=generator) < HIDDEN_SHARE)
    return Batch((text * real).masked_fill(hidden, MASK_TOKEN), text.masked_fill(~hidden, IGNORED), lengths)


if __name__ == "__main__":
    compare(task, ours, theirs)
