"""When a call that was written for plain attention is better served by `decode`."""

import torch

# `decode` spreads the keys over the card, which pays while there are too few queries to fill it.
MOST_QUERIES = 16


def decodable(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None = None) -> bool:
    """`decode` has no gradient, and autocast leaves a cache's dtype alone."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return False
    if torch.is_autocast_enabled(kind := "cuda" if q.is_cuda else "cpu"):
        return bool(k.dtype == v.dtype == torch.get_autocast_dtype(kind))
    return bool(q.dtype == k.dtype == v.dtype)
