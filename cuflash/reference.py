"""Standard attention in float64: the specification that every backend is tested against.

The functions take the arguments of `cuflash.attention` and `cuflash.attention_backward` on NumPy arrays and return
float64. They build the whole score matrix, and check only `layout` and the names of the options.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuflash import _dropout, _settings
from cuflash._gradients import Gradients

__all__ = ["attention", "attention_backward"]

_Array = NDArray[Any]


def attention(
    q: _Array, k: _Array, v: _Array, *, layout: str = "bshd", return_lse: bool = False, out: Any = None, **options: Any
) -> Any:
    """`out`, or `(out, lse)`."""
    _check("attention", layout, options)
    ndim = q.ndim
    q, k, v = (_heads_first(x, layout) for x in (q, k, v))
    terms = _terms(q, k, **options)
    q, k, v = np.where(terms.real_queries, q, 0), _per_query_head(k, terms), _per_query_head(v, terms)

    scores, _ = _scores(q, k, terms)
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), terms.sinks)
    with np.errstate(divide="ignore"):
        lse = top + np.log(_exp(terms.sinks, top) + _exp(scores, top).sum(-1, keepdims=True))
    result = _as_given((_exp(scores, lse) * terms.keep) @ v, ndim, layout)

    if out is not None:
        out[...], result = result, out
    return (result, lse[..., 0]) if return_lse else result


def attention_backward(
    dout: _Array,
    q: _Array,
    k: _Array,
    v: _Array,
    out: _Array,
    lse: _Array,
    *,
    dlse: _Array | None = None,
    bias_grad: bool = False,
    layout: str = "bshd",
    **options: Any,
) -> Gradients:
    """The gradients; given the `out` and `lse` of a longer key sequence, these keys' share of them."""
    _check("attention_backward", layout, options)
    ndim = q.ndim
    dout, q, k, v, out = (_heads_first(x, layout) for x in (dout, q, k, v, out))
    terms, kv_heads = _terms(q, k, **options), k.shape[-3]
    k, v = _per_query_head(k, terms), _per_query_head(v, terms)
    lse, dlse = (np.asarray(x, np.float64)[..., None] for x in (lse, 0 if dlse is None else dlse))
    dout, q, out, lse, dlse = (np.where(terms.real_queries, x, 0) for x in (dout, q, out, lse, dlse))

    scores, slope = _scores(q, k, terms)
    weights = _exp(scores, lse)
    delta = (dout * out).sum(-1, keepdims=True) - dlse
    dscores = weights * (terms.keep * (dout @ v.swapaxes(-1, -2)) - delta)
    dq = (dscores * slope) @ k
    dk = _per_kv_head((dscores * slope).swapaxes(-1, -2) @ q, kv_heads)
    dv = _per_kv_head((weights * terms.keep).swapaxes(-1, -2) @ dout, kv_heads)
    dsinks = _sum_to(-_exp(terms.sinks, lse) * delta, terms.sinks.shape).ravel()

    return Gradients(
        dq=_as_given(dq, ndim, layout),
        dk=_as_given(dk, ndim, layout),
        dv=_as_given(dv, ndim, layout),
        dbias=_sum_to(dscores, np.shape(options["bias"])) if bias_grad else None,
        dsinks=None if options.get("sinks") is None else dsinks,
    )


def _check(function: str, layout: str, options: dict[str, Any]) -> None:
    _settings.choice("layout", layout, _settings.LAYOUTS)
    for name in options:
        if name not in (_terms.__kwdefaults__ or ()):
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


class _Terms(NamedTuple):
    """What the options mean. The arrays broadcast against the scores, `(..., Hq, Lq, Lk)`."""

    scale: float
    softcap: float | None
    visible: _Array
    added: _Array  # bias and ALiBi
    sinks: _Array  # -inf without any
    keep: _Array  # dropout's factor on each weight
    real_queries: _Array  # not padding, which may hold anything


def _terms(
    q: _Array,
    k: _Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Any = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    key_range: Any = None,
    mask: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,  # this and `backend` choose how the function is computed, not which
    backend: str = "auto",
) -> _Terms:
    *batch, heads, q_length, head_size = q.shape
    shape = (*batch, heads, q_length, k.shape[-2])
    i, j = np.arange(q_length)[:, None], np.arange(k.shape[-2])

    # Each query's sequence, whether it has one, which keys belong to it, and its default offset.
    if cu_seqlens_q is None:
        sequences = tuple(batch)
        sequence = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1, 1)
        real, visible, offset = np.ones_like(i, bool), np.ones(shape, bool), np.array(k.shape[-2] - q_length)
    else:
        q_edges = np.asarray(cu_seqlens_q, np.int64).clip(0, q_length)
        k_edges = np.asarray(cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, np.int64).clip(0, k.shape[-2])
        sequences, real = (len(q_edges) - 1,), (q_edges[0] <= i) & (i < q_edges[-1])
        sequence = np.where(real, np.searchsorted(q_edges, i, "right") - 1, -1)[None]
        visible = np.broadcast_to((k_edges[sequence] <= j) & (j < k_edges[sequence + 1]), shape)
        offset = (k_edges[sequence + 1] - k_edges[sequence]) - (q_edges[sequence + 1] - q_edges[sequence])
        i, j = i - q_edges[sequence], j - k_edges[sequence]

    def per_query(option: Any) -> _Array:
        return np.asarray(np.append(np.broadcast_to(option, sequences), 0)[sequence])  # the 0 serves sequence -1

    p = i + (offset if q_offset is None else per_query(q_offset))
    left, right = (None, None) if window is None else window
    start, stop = (None, None) if key_range is None else key_range
    real = real if q_lens is None else real & (i < per_query(q_lens))
    conditions: list[tuple[Any, Callable[[Any], Any]]] = [
        (causal or None, lambda _: j <= p),
        (left, lambda left: p - j <= left),
        (right, lambda right: j - p <= right),
        (kv_lens, lambda kv_lens: j < per_query(kv_lens)),
        (start, lambda start: np.atleast_1d(start)[..., None, :, None] <= j),
        (stop, lambda stop: j < np.atleast_1d(stop)[..., None, :, None]),
        (mask, lambda mask: np.asarray(mask) != 0),
        (bias, lambda bias: ~(bias.astype(np.float64) <= (-65504 if bias.dtype == np.float16 else -1e8))),
    ]
    visible = visible & real
    for option, condition in conditions:
        if option is not None:
            visible &= condition(option)

    added = np.asarray(0 if bias is None else bias, np.float64)
    if alibi_slopes is not None:
        slopes = np.broadcast_to(np.asarray(alibi_slopes, np.float64), (*sequences, heads))
        added = added - np.concatenate([per_query(slopes[..., h]) for h in range(heads)], -3) * abs(p - j)

    keep = np.ones(shape if dropout else ())
    if dropout:
        sequence, i, j = (np.broadcast_to(x, shape) for x in (sequence, i, j))
        for *index, head in np.ndindex(*batch, heads):
            at = (*index, head)
            for number in np.unique(sequence[at][:, :1]):
                rows = sequence[at][:, 0] == number
                queries, keys = i[at][rows, 0], j[at][rows.argmax()]
                keep[at][rows] = _dropout.keep_mask(dropout, np.asarray(seed).item(), int(number), head, queries, keys)
        keep *= _dropout.keep_scale(dropout)

    sinks = np.asarray(-np.inf if sinks is None else sinks, np.float64).reshape(-1, 1, 1)
    return _Terms(head_size**-0.5 if scale is None else scale, softcap, visible, added, sinks, keep, real)


def _scores(q: _Array, k: _Array, terms: _Terms) -> tuple[_Array, Any]:
    """The scores, -inf where hidden, and their derivative with respect to q.k."""
    scores, slope = terms.scale * (q @ k.swapaxes(-1, -2)), terms.scale
    if terms.softcap is not None:
        tanh = np.tanh(scores / terms.softcap)
        scores, slope = terms.softcap * tanh, slope * (1 - tanh**2)
    return np.where(terms.visible, scores + terms.added, -np.inf), slope


def _exp(x: _Array, shift: _Array) -> _Array:
    """exp(x - shift), and 0 where both are -inf."""
    return np.asarray(np.exp(x - np.where(shift == -np.inf, 0, shift)))


def _heads_first(x: _Array, layout: str) -> _Array:
    """As `(..., heads, length, channels)` in float64."""
    x = np.asarray(x, np.float64)
    return x[None] if x.ndim == 2 else x.swapaxes(-2, -3) if x.ndim == 3 or layout == "bshd" else x


def _as_given(x: _Array, ndim: int, layout: str) -> _Array:
    return x[0] if ndim == 2 else _heads_first(x, layout)


def _per_query_head(x: _Array, terms: _Terms) -> _Array:
    """K or V with each head repeated for its query heads, and zeros for the keys that no query sees."""
    seen = np.expand_dims(terms.visible.any(-2), -1)
    return np.where(seen, x.repeat(seen.shape[-3] // max(x.shape[-3], 1), -3), 0)


def _per_kv_head(x: _Array, kv_heads: int) -> _Array:
    return np.asarray(x.reshape(*x.shape[:-3], kv_heads, x.shape[-3] // max(kv_heads, 1), *x.shape[-2:]).sum(-3))


def _sum_to(x: _Array, shape: tuple[int, ...]) -> _Array:
    """The gradient of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return np.asarray(x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1))).reshape(shape)
