"""Stand-ins for `jax.nn.dot_product_attention` and for the `attention_fn` of Flax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import cuflash

__all__ = ["attention_fn", "dot_product_attention"]


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """JAX's function of this name, computed by cuflash.

    Arrays are `(B, L, H, D)` or `(L, H, D)`. `is_causal` and `local_window_size` align the first query with the first
    key. A query that sees no key gets zeros, where JAX averages the values. `implementation` names another library's
    kernel, so anything but None is refused.
    """
    _refuse(implementation=implementation)
    shape = jnp.shape(query)
    if mask is not None and (mask := _with_rank(mask, 4)).dtype != bool:
        raise ValueError(f"mask must have dtype bool, got {mask.dtype}")
    if isinstance(scale, jax.core.Tracer):
        raise TypeError("scale must be a constant, not a traced value; multiply query by it and pass scale=1.0")
    results = cuflash.attention(
        *(_with_rank(array, 4) for array in (query, key, value)),
        causal=is_causal,
        scale=None if scale is None else float(scale),
        window=(local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size,
        q_offset=_top_left(query, key),
        q_lens=query_seq_lengths,
        kv_lens=key_value_seq_lengths,
        mask=mask,
        bias=None if bias is None else _with_rank(bias, 4),
        return_lse=return_residual,
    )
    if not return_residual:
        return results.reshape(*shape[:-1], results.shape[-1])
    out, lse = results
    residual = jax.lax.stop_gradient(lse).swapaxes(-1, -2).astype(out.dtype)
    return out.reshape(*shape[:-1], out.shape[-1]), residual.reshape(shape[:-1])


# Linen passes only the keywords that this signature names, so even those that are refused must be listed.
def attention_fn(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Any] | None = None,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
    *,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
) -> Any:
    """The `attention_fn` for the multi-head attention layers of Flax, Linen and NNX alike.

    Every `precision` and `force_fp32_for_softmax` is met: products have their dtype's full precision, and the softmax
    has float32's at least. Dropout needs `broadcast_dropout=False`. The weights are never stored, so `sow_weights`
    and custom einsums are refused. A query that sees no key gets zeros, where Flax averages the values.
    """
    if module is not None:
        raise ValueError("cuflash never stores the attention weights, so module must be None: drop sow_weights=True")
    _refuse(
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    dropout = 0.0 if deterministic else dropout_rate
    if dropout and broadcast_dropout:
        raise ValueError("cuflash drops weights independently in each sequence and head; set broadcast_dropout=False")
    if dropout and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs dropout_rng, unless deterministic=True")
    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    else:
        dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
        query, key, value = (jnp.asarray(array, dtype) for array in (query, key, value))
    rank = max(query.ndim, 4)
    out = cuflash.attention(
        *(_with_rank(array, rank) for array in (query, key, value)),
        causal=is_causal,
        q_offset=_top_left(query, key),
        mask=None if mask is None else _with_rank(mask, rank).astype(bool),  # Flax's masks are floats.
        bias=None if bias is None else _with_rank(bias, rank),
        dropout=dropout,
        seed=dropout_rng if dropout else None,
    )
    return out.reshape(*query.shape[:-1], out.shape[-1])


def _with_rank(array: Any, rank: int) -> Any:
    array = jnp.asarray(array)
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _top_left(query: Any, key: Any) -> int | None:
    return None if jnp.shape(query)[-3:-2] == jnp.shape(key)[-3:-2] else 0


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"cuflash computes attention with its own kernels, so {name} must be None, got {value!r}")
