"""cuflash as an `attn_implementation` of transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

import cuflash
from cuflash.compat import _decodable, _layer_mask

__all__ = ["register"]

# transformers takes any name that contains "flash" for the flash-attn package.
_NAME = "cufa"
# Layers pass on every keyword of the model's call. These are the ones that would change attention.
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices", "sinks")


def register() -> str:
    """Makes cuflash known to transformers, and returns the name to pass as `attn_implementation`."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _layer_mask.build)
    return _NAME


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _layer_mask.LayerMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface: tensors come as `(B, H, L, D)`, and the result leaves as `(B, L, H, D)`.

    As in eager attention, a mask has the last word on causality and windows.
    """
    for name in _REFUSED:
        if name in others and others[name] is not None and others[name] is not False:
            raise ValueError(f'cuflash cannot honour {name}; load the model with attn_implementation="eager"')
    if isinstance(attention_mask, _layer_mask.LayerMask):
        mask = attention_mask
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _unmasked(query.shape[2], key.shape[2], is_causal, sliding_window)
    elif attention_mask.ndim == 4:
        mask = _layer_mask.LayerMask({"mask" if attention_mask.dtype == torch.bool else "bias": attention_mask}, None)
    else:
        raise ValueError(f"attention_mask must have 4 axes when it reaches a layer, got {tuple(attention_mask.shape)}")

    is_plain = position_bias is None and cu_seq_lens_q is None
    if mask.decode is not None and is_plain and not dropout and _decodable.decodable(query, key, value, s_aux):
        out = cuflash.decode(
            query, key, value, scale=scaling, layout="bhsd", softcap=softcap, sinks=s_aux, **mask.decode
        )
        return out.transpose(1, 2).contiguous(), None

    options = mask.attention
    if position_bias is not None:
        options = {**options, "bias": position_bias + options["bias"] if "bias" in options else position_bias}
    if cu_seq_lens_q is not None:
        options = _within_sequences(options, query, key, cu_seq_lens_q, cu_seq_lens_k)
    # Transposing the inputs is free, and transposing the result would cost a copy.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return cuflash.attention(q, k, v, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, **options), None


def _unmasked(queries: int, keys: int, is_causal: bool, sliding_window: int | None) -> _layer_mask.LayerMask:
    """For a model that builds no mask."""
    options: _layer_mask.Options = {"causal": is_causal}
    if sliding_window is not None:
        options["window"] = sliding_window - 1, sliding_window - 1
    return _layer_mask.LayerMask(options, options if queries <= _decodable.MOST_QUERIES and queries < keys else None)


def _within_sequences(
    options: _layer_mask.Options,
    query: torch.Tensor,
    key: torch.Tensor,
    q_offsets: torch.Tensor,
    k_offsets: torch.Tensor | None,
) -> _layer_mask.Options:
    """Narrows the key range to each query's own sequence. The offsets count through the flattened batch."""
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise ValueError(f"cu_seq_lens_q needs as many keys as queries, got {key.shape[2]} and {length}")
    q_offsets = q_offsets.to(query.device)
    k_offsets = q_offsets if k_offsets is None else k_offsets.to(query.device)
    tokens = torch.arange(batch * length, dtype=q_offsets.dtype, device=query.device).view(batch, length)
    following = torch.searchsorted(q_offsets, tokens, side="right").clamp(1, q_offsets.shape[0] - 1)
    start, stop = k_offsets[following - 1] - tokens[:, :1], k_offsets[following] - tokens[:, :1]
    least, most = options.get("key_range", (None, None))
    start = start if least is None else torch.maximum(start, least)
    stop = stop if most is None else torch.minimum(stop, most)
    return {**options, "key_range": (start, stop)}
