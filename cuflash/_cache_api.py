"""The public functions of generation. Like those of `_api`, they only sort their arguments."""

from collections.abc import Sequence
from typing import Any

from cuflash._api import Small, Window, add_key_range
from cuflash._arrays import framework_of
from cuflash._settings import pair, read_settings, show


def decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    cache_lens: Small = None,
    *,
    block_table: Small = None,
    cu_seqlens_q: Small = None,
    causal: bool = True,
    scale: float | None = None,
    layout: str = "bshd",
    window: Window | None = None,
    key_range: Sequence[Small] | None = None,
    draft_mask: Any = None,
    alibi_slopes: Small = None,
    softcap: float | None = None,
    sinks: Small = None,
    rotary: Sequence[Any] | None = None,
    rotary_interleaved: bool = False,
    positions: Small = None,
    k_scale: Small = None,
    v_scale: Small = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Any = None,
    backend: str = "auto",
) -> Any:
    """Attention of each sequence's newest tokens over its KV cache, which is read where it lies.

    The cache already holds the queries' own keys and values: call `append` first. Query `i` of `Lq` stands at
    position `p = cache_len - Lq + i`, and `causal`, `scale`, `window`, `key_range`, `alibi_slopes`, `softcap`,
    `sinks`, `return_lse` and `out` mean what they do in `attention`. Slots past `cache_lens` and pages wholly
    outside the window have no effect, even if they are NaN. There is no gradient.

    Lengths and tables on the GPU are never read by the host, so one captured CUDA graph serves every step.
    They are clamped, and a page number outside the pool hides its keys, unless the environment has `CUFLASH_CHECK=1`.

    Args:
        q: `(B, Lq, Hq, D)`, or `(total, Hq, D)` with `cu_seqlens_q`. It has the cache's dtype, unless that is fp8.
        k_cache: Dense, `(B, capacity, Hkv, D)`, or paged, `(pages, page_size, Hkv, D)`. Any strides and page size.
        v_cache: Likewise, with Dv channels.
        cache_lens: Each sequence's number of tokens, the queries included. None is the whole capacity.
        block_table: `(B, max_pages)`. Token `j` of sequence `b` is in page `block_table[b, j // page_size]`.
        cu_seqlens_q: The `B + 1` offsets of packed queries, for a batch that mixes prompts and single tokens.
        layout: `"bshd"`, or `"bhsd"`, which swaps the middle axes of the caches, and of q unless it is packed.
        draft_mask: Bool or integer, `(B, Lq, Lq)`: which of the newest `Lq` keys each query may see, for speculative
            trees. With packed q it is `(B, n, n)`, and limits only a sequence's first `n` queries and new keys.
        rotary: `(cos, sin)`, each `(positions, R / 2)`, rotates the first R channels of q by its position.
        rotary_interleaved: Pair the channels as `(2m, 2m + 1)` rather than `(m, m + R / 2)`.
        positions: `(B, Lq)`, or `(total,)`: the rotary positions, where they are not `p`.
        k_scale, v_scale: A number, or one per KV head, by default 1. An fp8 (e4m3) cache holds `value / scale`.
            A uint8 cache that comes with a scale is read as e4m3.
        num_splits: Into how many pieces to cut the keys, to be worked on at once. By default the kernel chooses.
        batch_invariant: Give a sequence the same bits whatever else is in the batch. It excludes `num_splits`.
        backend: As in `attention`, but `"auto"` leaves a NumPy cache on the CPU.

    Returns:
        `out`, or `(out, lse)`, as `attention` does.

    Example:
        >>> import numpy as np, cuflash
        >>> k_cache = v_cache = np.ones((2, 128, 4, 64), np.float16)
        >>> cuflash.decode(np.ones((2, 1, 8, 64), np.float16), k_cache, v_cache, [100, 7]).shape
        (2, 1, 8, 64)
    """
    settings = read_settings(
        window, causal, scale, layout, softcap, 0.0, False, backend, return_lse, False,
        "decode", rotary_interleaved, num_splits, batch_invariant,
    )  # fmt: skip
    arrays = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if cache_lens is not None:
        arrays["cache_lens"] = cache_lens
    if block_table is not None:
        arrays["block_table"] = block_table
    if cu_seqlens_q is not None:
        arrays["cu_seqlens_q"] = cu_seqlens_q
    if key_range is not None:
        add_key_range(arrays, key_range)
    if draft_mask is not None:
        arrays["draft_mask"] = draft_mask
    if alibi_slopes is not None:
        arrays["alibi_slopes"] = alibi_slopes
    if sinks is not None:
        arrays["sinks"] = sinks
    if not (rotary is positions is k_scale is v_scale is None):
        _add_encoding(arrays, rotary, positions, k_scale, v_scale)
    if out is not None:
        arrays["out"] = out
    results = framework_of(q).call(arrays, settings)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def append(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    start: Small,
    *,
    block_table: Small = None,
    cu_seqlens: Small = None,
    layout: str = "bshd",
    rotary: Sequence[Any] | None = None,
    rotary_interleaved: bool = False,
    positions: Small = None,
    k_scale: Small = None,
    v_scale: Small = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Writes new keys and values into a KV cache, in place. `decode` describes the cache and its options.

    Rows that do not fit, or whose page number is outside the pool, are dropped; with `CUFLASH_CHECK=1` in the
    environment they raise. There is no gradient.

    Args:
        k_cache, v_cache: They may interleave in one buffer, but share no element with each other or with an input.
        k, v: `(B, L, Hkv, D)` and `(B, L, Hkv, Dv)`, or packed with `cu_seqlens`. They have the cache's dtype, unless
            that is fp8, whose values saturate at ±448.
        start: One int, or one per sequence: its length before the call, and so its first new slot. It is not changed.
        cu_seqlens: The `B + 1` offsets of packed rows.
        rotary: Rotates k by its slot, or by `positions`.

    Returns:
        `(k_cache, v_cache)`: the very arrays that were given. JAX gets new ones, which reuse the old ones' memory
        if those are donated.

    Example:
        >>> import numpy as np, cuflash
        >>> k_cache, v_cache = np.zeros((2, 2, 128, 4, 64), np.float16)
        >>> k = v = np.ones((2, 1, 4, 64), np.float16)
        >>> k_cache, v_cache = cuflash.append(k_cache, v_cache, k, v, [99, 6])
    """
    settings = read_settings(operation="append", layout=layout, backend=backend, rotary_interleaved=rotary_interleaved)
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "start": start}
    if block_table is not None:
        arrays["block_table"] = block_table
    if cu_seqlens is not None:
        arrays["cu_seqlens"] = cu_seqlens
    if not (rotary is positions is k_scale is v_scale is None):
        _add_encoding(arrays, rotary, positions, k_scale, v_scale)
    results = framework_of(k_cache, "k_cache").call(arrays, settings)
    return results["k_cache"], results["v_cache"]


def merge(outs: Sequence[Any], lses: Sequence[Any], *, layout: str = "bshd", backend: str = "auto") -> tuple[Any, Any]:
    """Combines the results of the same queries over disjoint sets of keys into the result over all of them.

    A row with `lse = -inf` adds nothing. Give `sinks` to one part only. torch and JAX differentiate it.

    Args:
        outs: A list or tuple of each part's `out`, all of one shape. 3-D parts are packed. Their dtypes may differ.
        lses: Each part's `lse`.
        layout: That of the `outs`.
        backend: As in `attention`, but `"auto"` leaves NumPy arrays on the CPU.

    Returns:
        `(out, lse)`. `out` has the widest dtype among `outs`, and float32 for float16 with bfloat16.

    Example:
        >>> import numpy as np, cuflash
        >>> q = k = v = np.ones((2, 128, 8, 64), np.float16)
        >>> parts = [cuflash.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(50), slice(50, None))]
        >>> out, lse = cuflash.merge(*zip(*parts))
    """
    settings = read_settings(operation="merge", layout=layout, backend=backend)
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple of arrays, got {show(parts)}")
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must have the same number of parts, at least 1; got {len(outs)} and {len(lses)}"
        )
    arrays = {}
    for part, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        arrays[f"out{part}"], arrays[f"lse{part}"] = out, lse
    results = framework_of(outs[0], "outs[0]").call(arrays, settings)
    return results["out"], results["lse"]


def _add_encoding(arrays: dict[str, Any], rotary: Any, positions: Small, k_scale: Small, v_scale: Small) -> None:
    if rotary is not None:
        arrays["cos"], arrays["sin"] = pair("rotary", rotary, "(cos, sin)")
    if positions is not None:
        arrays["positions"] = positions
    if k_scale is not None:
        arrays["k_scale"] = k_scale
    if v_scale is not None:
        arrays["v_scale"] = v_scale
