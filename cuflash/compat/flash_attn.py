"""Stand-ins for the functions of flash-attn 2, on torch tensors.

`causal` and `window_size` align the last query with the last key. A negative side of a window is open, and
`softcap=0.0` is off. `max_seqlen` arguments are only launch bounds, which cuflash does not need.
"""

import numbers
from typing import Any

import torch
from torch import Tensor

import cuflash
from cuflash import _settings

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `(B, L, H, D)` tensors.

    `return_attn_probs` gives `(out, lse, an empty tensor)`. It is refused with dropout, where the third would hold
    the weights.
    """
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv` of shape `(B, L, 3, H, D)`."""
    q, k, v = _unpack("qkv", qkv, 5, 3)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv` of shape `(B, Lk, 2, Hkv, D)`."""
    k, v = _unpack("kv", kv, 5, 2)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed `(total, H, D)` tensors.

    With `block_table`, k and v are pools of pages, `(pages, page_size, Hkv, D)`; there is then neither dropout nor
    a gradient.
    """
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, cu_seqlens_q=cu_seqlens_q)
    if block_table is None:
        options["cu_seqlens_k"] = cu_seqlens_k
        return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)
    if dropout_p:
        raise ValueError(f"dropout_p must be 0 with block_table, got {dropout_p}")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise ValueError("there is no gradient with block_table; use torch.no_grad()")
    lengths = cu_seqlens_k[1:] - cu_seqlens_k[:-1]
    results = cuflash.decode(q, k, v, lengths, block_table=block_table, return_lse=return_attn_probs, **options)
    return (*results, q.new_empty(0)) if return_attn_probs else results


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape `(total, 3, H, D)`."""
    q, k, v = _unpack("qkv", qkv, 4, 3)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, cu_seqlens_q=cu_seqlens)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape `(total, 2, Hkv, D)`."""
    k, v = _unpack("kv", kv, 4, 2)
    options = _options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches, in place, and attends over those. The result carries no gradient.

    `cache_seqlens` is each sequence's length before the write, and is left alone. Without `causal` or a window,
    every query is rotated at that position. Of a dense cache with more rows than q, the first are used.
    """
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos and rotary_sin need the new k and v")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, the slots to write them from")
    if cache_batch_idx is None and block_table is None and k_cache.shape[0] > q.shape[0]:
        cache_batch_idx = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table; select rows of the table instead")
        block_table = cache_batch_idx[:, None]  # A dense cache is a pool with one page per sequence.
    if k is not None:
        _check_query(q, k)
    lengths = _lengths(cache_seqlens, q)

    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    storage: dict[str, Any] = {"block_table": block_table}
    if cache_leftpad is not None:
        options["key_range"] = cache_leftpad[:, None], None
    if k is not None and rotary_cos is not None:
        storage.update(rotary=(rotary_cos, rotary_sin), rotary_interleaved=rotary_interleaved)
        if not causal and options["window"] == (None, None):
            options["positions"] = lengths[:, None]
        elif k.shape[1] != q.shape[1]:
            options["positions"] = lengths[:, None] + torch.arange(q.shape[1], device=lengths.device)
    with torch.no_grad():
        if k is not None:
            cuflash.append(k_cache, v_cache, k, v, lengths, **storage)
            lengths = lengths + k.shape[1]
        splits = None if num_splits < 1 else num_splits
        return cuflash.decode(
            q, k_cache, v_cache, lengths, num_splits=splits, return_lse=return_softmax_lse, **storage, **options
        )


def _check_query(q: Tensor, k: Tensor) -> None:
    """`append` holds k to the cache. `decode` would do the same for q, but only after the write."""
    fits = q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3]
    if not (fits and k.shape[2] > 0 and q.shape[2] % k.shape[2] == 0):
        raise ValueError(
            "q and k must be (B, L, H, D) with the same B and D, and q's heads a multiple of k's; "
            f"got q {tuple(q.shape)} and k {tuple(k.shape)}"
        )
    if q.dtype != k.dtype and not torch.is_autocast_enabled(q.device.type):
        raise TypeError(f"q and k must have one dtype, got {q.dtype} and {k.dtype}")
    if q.device != k.device:
        raise ValueError(f"q and k must be on one device, got {q.device} and {k.device}")


def _lengths(cache_seqlens: Any, q: Tensor) -> Any:
    """None, or a tensor: a CUDA graph refuses lengths on the host."""
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    length: Any = _settings.untraced(cache_seqlens)
    if not isinstance(length, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"cache_seqlens must be an int or a tensor, got {_settings.show(cache_seqlens)}")
    return torch.full(q.shape[:1], length, dtype=torch.int32, device=q.device)


def _options(scale: float | None, causal: bool, window: Any, softcap: Any, slopes: Any, **more: Any) -> dict[str, Any]:
    """Those that `attention` and `decode` share."""
    left, right = (None, None) if window is None else _settings.pair("window_size", window, "(left, right)")
    if torch.compiler.is_dynamo_compiling():
        left, right, softcap = map(_settings.untraced, (left, right, softcap))
    sides = None if left is None or left < 0 else left, None if right is None or right < 0 else right
    cap = None if softcap is None or softcap <= 0 else softcap
    if getattr(slopes, "requires_grad", False):  # flash-attn gives them no gradient.
        slopes = slopes.detach()
    return {"scale": scale, "causal": causal, "window": sides, "softcap": cap, "alibi_slopes": slopes, **more}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, deterministic: bool, probabilities: bool, options: dict[str, Any]
) -> Any:
    if probabilities and dropout:
        raise ValueError("cuflash never stores the attention weights, so return_attn_probs=True needs dropout_p=0")
    results = cuflash.attention(
        q, k, v, dropout=dropout, deterministic=deterministic, return_lse=probabilities, **options
    )
    return (*results, q.new_empty(0)) if probabilities else results


def _unpack(name: str, packed: Tensor, rank: int, count: int) -> tuple[Tensor, ...]:
    if packed.ndim != rank or packed.shape[-3] != count:
        leading = "B, L" if rank == 5 else "total"
        raise ValueError(f"{name} must have shape ({leading}, {count}, H, D), got {tuple(packed.shape)}")
    return tuple(packed.unbind(-3))
