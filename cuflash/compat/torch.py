"""A stand-in for `torch.nn.functional.scaled_dot_product_attention`."""

from typing import Any

import torch

import cuflash
from cuflash._arrays import _torch_ops  # noqa: F401 (so that a saved torch.export program can be loaded)
from cuflash.compat import _decodable

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch's function of this name, computed by cuflash.

    Tensors are `(..., H, L, D)`, and their leading axes broadcast. `is_causal` aligns the first query with the first
    key. `attn_mask` is bool, additive, or a causal bias of `torch.nn.attention.bias`. An additive value at or below
    -1e8 hides its key. `dropout_p=1` is refused. If `query` is a transposed view of `(B, L, H, D)`, so is the result.
    """
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    rank = query.ndim
    if rank < 4 or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        rank = max(rank, key.ndim, value.ndim)
        query, key, value = _broadcast(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]

    options: dict[str, Any] = {}
    if is_causal and queries != keys:
        options["q_offset"] = 0
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # A CausalBias, which holds no values.
        if is_causal:
            raise ValueError("attn_mask is a causal bias, so is_causal must be False")
        is_causal = True
        if attn_mask.variant.name == "UPPER_LEFT":
            options["q_offset"] = 0
    elif attn_mask is not None:
        if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
            raise TypeError(f"attn_mask must have dtype bool or a float dtype, got {attn_mask.dtype}")
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = _with_rank(attn_mask, query.ndim)

    layout = "bhsd"
    if rank == 4 and queries > 1 and 0 < query.stride(1) < query.stride(2):
        layout, query, key, value = "bshd", query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    is_step = queries <= _decodable.MOST_QUERIES < keys and query.ndim == 4 and not options and not dropout_p
    if is_step and _decodable.decodable(query, key, value):
        out = cuflash.decode(query, key, value, causal=is_causal, scale=scale, layout=layout)
    else:
        out = cuflash.attention(
            query, key, value, causal=is_causal, scale=scale, layout=layout, dropout=dropout_p, **options
        )
    if layout == "bshd":
        return out.transpose(1, 2)
    return out if rank >= 4 else out.reshape(out.shape[4 - rank :])


def _with_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def _broadcast(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> list[torch.Tensor]:
    """Views with equal batch axes, one at least, and as many key heads as value heads."""
    ranks = query.ndim, key.ndim, value.ndim
    if min(ranks) < 2:
        raise ValueError(f"query, key and value must each have at least 2 axes, got {ranks}")
    tensors = [_with_rank(tensor, max(*ranks, 4)) for tensor in (query, key, value)]
    q_heads, k_heads, v_heads = (tensor.shape[-3] for tensor in tensors)
    if k_heads != v_heads and k_heads != 1 and v_heads != 1:
        raise ValueError(f"key and value must have the same number of heads, or one; got {k_heads} and {v_heads}")
    kv_heads = v_heads if k_heads == 1 else k_heads
    if not enable_gqa and q_heads != kv_heads and kv_heads != 1:
        if q_heads != 1:
            raise ValueError(f"query has {q_heads} heads and key has {kv_heads}, which needs enable_gqa=True")
        q_heads = kv_heads

    batch = tensors[0].shape[:-3]
    if not batch == tensors[1].shape[:-3] == tensors[2].shape[:-3]:
        batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in tensors))
    return [
        tensor if tensor.shape[:-2] == (*batch, heads) else tensor.expand(*batch, heads, -1, -1)
        for tensor, heads in zip(tensors, (q_heads, kv_heads, kv_heads), strict=True)
    ]
