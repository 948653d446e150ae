"""Attention and its gradients. Each sorts its arguments into arrays and settings, and hands both to a framework."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from cuflash._arrays import framework_of
from cuflash._gradients import Gradients
from cuflash._settings import Settings, pair, read_settings
from cuflash._values import check_unused_seed

Small: TypeAlias = Any  # a number, a list, a host array, or an array on q's device
Window: TypeAlias = Sequence[int | None]


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "bshd",
    window: Window | None = None,
    q_offset: Small = None,
    q_lens: Small = None,
    kv_lens: Small = None,
    key_range: Sequence[Small] | None = None,
    mask: Any = None,
    cu_seqlens_q: Small = None,
    cu_seqlens_k: Small = None,
    bias: Any = None,
    alibi_slopes: Small = None,
    softcap: float | None = None,
    sinks: Small = None,
    dropout: float = 0.0,
    seed: Small = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
    backend: str = "auto",
) -> Any:
    """Exact attention, `softmax(scale * q @ k.T) @ v`, without ever storing the scores.

    Takes CuPy, NumPy, torch, JAX or other DLPack arrays, and returns the same kind on the same device.
    On a GPU it runs on the framework's current stream, never synchronises, and can be captured in a
    CUDA graph. torch and JAX differentiate it, through `out` and `lse`, with respect to q, k, v, `bias`
    and `sinks`; with CuPy and NumPy, call `attention_backward`.

    Query `i` stands at position `p = i + q_offset`. Over the keys `j` that every given option leaves visible:

        s = scale * q.k
        s = softcap * tanh(s / softcap)
        s = s + bias - alibi_slope * |p - j|
        w = exp(s) / (exp(sink) + sum of exp(s))
        out = dropout(w) @ v

    A query that sees no key gets `out = 0`, `lse = -inf` (the sink, if there is one) and zero gradients.
    Options combine freely, except that packed input takes neither `mask` nor `bias`. Offsets, lengths,
    slopes and sinks may be numbers, lists or host arrays, which are checked, or arrays on q's GPU, which
    the host never reads: those are clamped, unless the environment has `CUFLASH_CHECK=1`.

    Args:
        q: `(..., Lq, Hq, D)` with one or more batch axes; `(Lq, D)` for one head of one sequence; or
            `(total, Hq, D)`, packed, with `cu_seqlens_q`. float16, bfloat16, float32 or float64, any strides.
        k: `(..., Lk, Hkv, D)`. Query head `h` reads KV head `h // (Hq // Hkv)`.
        v: `(..., Lk, Hkv, Dv)`. D and Dv are each from 1 to 512.
        causal: Hide the keys with `j > p`.
        scale: The factor on the scores, by default `1 / sqrt(D)`.
        layout: `"bshd"`, or `"bhsd"` for heads before the sequence. It does not affect packed arrays.
        window: `(left, right)` keeps `p - left <= j <= p + right`. A side is at least 0, or None for open.
        q_offset: An int, or one per sequence. The default, `Lk - Lq`, aligns the last query with the last
            key; 0 aligns the first ones, as torch and JAX do. With lengths and `Lq != Lk` there is no default.
        q_lens: Each sequence's number of queries. Later rows are empty, whatever they hold.
        kv_lens: Each sequence's number of keys. Later keys have no effect, even if they are NaN.
        key_range: `(start, stop)` keeps `start <= j < stop`. Each is None, an int or `(..., Lq)`; packed,
            `(total,)`. It expresses left padding, documents and prefixes in linear memory.
        mask: Bool or integer, `(Lq, Lk)` or `(..., Hq, Lq, Lk)`, true where a key is visible. Any axis may be 1.
        cu_seqlens_q: The `n + 1` offsets of `n` packed sequences. `i` and `j` count from a sequence's start.
        cu_seqlens_k: The same for k and v, by default `cu_seqlens_q`.
        bias: Added to the scores; any float dtype, shaped like `mask`. A value at or below -1e8, or its
            dtype's minimum, hides the key.
        alibi_slopes: `(Hq,)` or `(..., Hq)`.
        softcap: A positive bound on the scores.
        sinks: `(Hq,)`: the score of one more key, whose value is zero.
        dropout: The share of weights to drop, at least 0 and below 1.
        seed: An int, a one-element integer array or a JAX key. Equal seeds drop the same weights on every
            backend. Dropout needs it, except with torch, whose generator then supplies it.
        deterministic: Make the backward pass bit-reproducible, as the forward pass always is. torch's
            deterministic mode does so too.
        return_lse: Also return the natural log of the softmax denominator.
        out: An array to write the result into. Not for JAX, nor while torch records gradients.
        backend: `"auto"` gives GPU arrays the fastest kernel for their card, sends NumPy arrays to a GPU and
            back if one is usable, and computes everything else on the CPU. `"hopper"`, `"portable"` and
            `"cpu"` name a backend; arrays that live elsewhere are copied there and back.

    Returns:
        `out`, in q's layout and dtype with Dv channels; or `(out, lse)`. `lse` is `(..., Hq, Lq)`, or
        `(Hq, total)` for packed input, in float32 (float64 for float64 input).

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing has been launched.
        BackendError: The call needs a GPU, CuPy or NVRTC that is missing.

    Example:
        >>> import numpy as np, cuflash
        >>> q = k = v = np.ones((2, 128, 8, 64), np.float16)
        >>> cuflash.attention(q, k, v, causal=True).shape
        (2, 128, 8, 64)
    """
    settings = read_settings(window, causal, scale, layout, softcap, dropout, deterministic, backend, return_lse, False)
    arrays = {"q": q, "k": k, "v": v}
    if not (q_offset is q_lens is kv_lens is key_range is mask is cu_seqlens_q is cu_seqlens_k is None):
        _add_visibility(arrays, q_offset, q_lens, kv_lens, key_range, mask, cu_seqlens_q, cu_seqlens_k)
    if not (bias is alibi_slopes is sinks is seed is None):
        _add_weighting(arrays, bias, alibi_slopes, sinks, seed, settings)
    if out is not None:
        arrays["out"] = out
    results = framework_of(q).call(arrays, settings)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    bias_grad: bool = False,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "bshd",
    window: Window | None = None,
    q_offset: Small = None,
    q_lens: Small = None,
    kv_lens: Small = None,
    key_range: Sequence[Small] | None = None,
    mask: Any = None,
    cu_seqlens_q: Small = None,
    cu_seqlens_k: Small = None,
    bias: Any = None,
    alibi_slopes: Small = None,
    softcap: float | None = None,
    sinks: Small = None,
    dropout: float = 0.0,
    seed: Small = None,
    deterministic: bool = False,
    backend: str = "auto",
) -> Gradients:
    """The gradients of `attention`, from scores that are recomputed tile by tile.

    Give it the arrays and options of the forward call, the `seed` included; `attention` describes them.
    Given the `out` and `lse` of a longer key sequence, and this block's `q_offset`, it returns this
    block's share of the gradients, as ring attention needs.

    Args:
        dout: The loss's gradient with respect to `out`, in its shape and dtype.
        out: What `attention` returned.
        lse: What `attention` returned with `return_lse=True`.
        dlse: The loss's gradient with respect to `lse`, if it depends on it.
        bias_grad: Also compute `dbias`, summed over the axes along which `bias` is broadcast.
        deterministic: Give the same bits on every run.

    Returns:
        `Gradients`, with `dq`, `dk`, `dv`, `dbias` and `dsinks`. It unpacks as `dq, dk, dv`.

    Example:
        >>> import numpy as np, cuflash
        >>> q = k = v = dout = np.ones((2, 128, 8, 64), np.float16)
        >>> out, lse = cuflash.attention(q, k, v, causal=True, return_lse=True)
        >>> dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True)
    """
    settings = read_settings(window, causal, scale, layout, softcap, dropout, deterministic, backend, False, bias_grad)
    arrays = {"q": q, "k": k, "v": v}
    _add_visibility(arrays, q_offset, q_lens, kv_lens, key_range, mask, cu_seqlens_q, cu_seqlens_k)
    _add_weighting(arrays, bias, alibi_slopes, sinks, seed, settings)
    arrays.update(out=out, lse=lse, dout=dout)
    if dlse is not None:
        arrays["dlse"] = dlse
    return Gradients(**framework_of(q).call(arrays, settings))


# Spelled out, because a loop over the options would add to every call's host time.
def _add_visibility(
    arrays: dict[str, Any],
    q_offset: Small,
    q_lens: Small,
    kv_lens: Small,
    key_range: Sequence[Small] | None,
    mask: Any,
    cu_seqlens_q: Small,
    cu_seqlens_k: Small,
) -> None:
    if q_offset is not None:
        arrays["q_offset"] = q_offset
    if q_lens is not None:
        arrays["q_lens"] = q_lens
    if kv_lens is not None:
        arrays["kv_lens"] = kv_lens
    if key_range is not None:
        add_key_range(arrays, key_range)
    if mask is not None:
        arrays["mask"] = mask
    if cu_seqlens_q is not None:
        arrays["cu_seqlens_q"] = arrays["cu_seqlens_k"] = cu_seqlens_q
    if cu_seqlens_k is not None:
        arrays["cu_seqlens_k"] = cu_seqlens_k


def add_key_range(arrays: dict[str, Any], key_range: Sequence[Small]) -> None:
    start, stop = pair("key_range", key_range, "(start, stop)")
    if start is not None:
        arrays["range_start"] = start
    if stop is not None:
        arrays["range_stop"] = stop


def _add_weighting(
    arrays: dict[str, Any], bias: Any, alibi_slopes: Small, sinks: Small, seed: Small, settings: Settings
) -> None:
    if bias is not None:
        arrays["bias"] = bias
    if alibi_slopes is not None:
        arrays["alibi_slopes"] = alibi_slopes
    if sinks is not None:
        arrays["sinks"] = sinks
    if seed is not None and settings.dropout:
        arrays["seed"] = seed
    elif seed is not None:
        check_unused_seed(seed)
