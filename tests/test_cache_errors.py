"""Bad arguments of `decode`, `append` and `merge` get a message that names the cause."""

import numpy as np
import pytest
from support.frameworks import EVERYWHERE, Foreign, convert

import cuflash


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def caches(*shape, dtype=np.float16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


def decode(kind="numpy", **changes):
    arguments = {"q": zeros(2, 3, 4, 64), **caches(2, 10, 2, 64), "cache_lens": [5, 10]} | changes
    return cuflash.decode(**{name: convert(kind, value) for name, value in arguments.items()})


def append(kind="numpy", **changes):
    arguments = {**caches(2, 10, 2, 64), "k": zeros(2, 3, 2, 64), "v": zeros(2, 3, 2, 64), "start": [2, 7]} | changes
    return cuflash.append(**{name: convert(kind, value) for name, value in arguments.items()})


ROTARY = zeros(10, 4), zeros(10, 4)
BYTES = caches(2, 10, 2, 64, dtype=np.uint8)
SHARED = [
    (TypeError, "v_cache must be a NumPy array", {"v_cache": None}),
    (TypeError, "k_cache and v_cache must have one dtype", {"v_cache": zeros(2, 10, 2, 64, dtype=np.float32)}),
    (TypeError, "must have the cache's dtype, float32, got float16", caches(2, 10, 2, 64, dtype=np.float32)),
    (TypeError, "k_cache must have dtype .* got int8", caches(2, 10, 2, 64, dtype=np.int8)),
    (TypeError, "only if it comes with k_scale", BYTES),
    (ValueError, "v_scale is only for an fp8 cache", {"v_scale": 1.0}),
    (ValueError, r"k_scale must have one value, or one per KV head: shape \(2,\)", BYTES | {"k_scale": [1.0] * 4}),
    (ValueError, "k_scale must be finite and above 0", BYTES | {"k_scale": [1.0, 0.0]}),
    (ValueError, "k_cache must have 4 axes", caches(10, 2, 64)),
    (ValueError, "k_cache and v_cache must have the same shape", {"v_cache": zeros(2, 9, 2, 64)}),
    (ValueError, "k_cache must have the same head size", caches(2, 10, 2, 32)),
    (ValueError, "v_cache's head size must be from 1 to 512", {"v_cache": zeros(2, 10, 2, 513)}),
    (ValueError, "a paged one needs block_table", caches(7, 10, 2, 64)),
    (ValueError, r"block_table must have shape \(2, max_pages\)", {"block_table": [0, 1]}),
    (TypeError, "block_table must hold integers", {"block_table": [[0.0], [1.0]]}),
    (TypeError, r"rotary must be a pair \(cos, sin\)", {"rotary": zeros(2, 10, 4)}),
    (TypeError, "rotary's sin must be a NumPy array", {"rotary": (ROTARY[0], None)}),
    (ValueError, r"R / 2.*got \(10, 64\)", {"rotary": (zeros(10, 64), zeros(10, 64))}),
    (ValueError, "hold positions 0 to 8, but a token has position 9", {"rotary": (zeros(9, 4), zeros(9, 4))}),
    (ValueError, "a token has position -1", {"rotary": ROTARY, "positions": [[0, 1, 2], [0, -1, 2]]}),
    (ValueError, "positions must have", {"rotary": ROTARY, "positions": [0, 1]}),
    (ValueError, "positions .* needs rotary", {"positions": [[0, 1, 2]]}),
    (ValueError, "rotary_interleaved .* needs rotary", {"rotary_interleaved": True}),
    (TypeError, "rotary_interleaved must be True or False", {"rotary": ROTARY, "rotary_interleaved": "yes"}),
    (ValueError, "layout must be one of", {"layout": "hnd"}),
]
DECODE = [
    (ValueError, r"add a length axis: q\[:, None\]", {"q": zeros(2, 4, 64)}),
    (ValueError, "with cu_seqlens_q, q must be packed", {"cu_seqlens_q": [0, 3, 6]}),
    (ValueError, "never decrease", {"q": zeros(6, 4, 64), "cu_seqlens_q": [0, 4, 3]}),
    (ValueError, "3 heads must be a multiple of k_cache's 2", {"q": zeros(2, 1, 3, 64)}),
    (ValueError, 'would fit layout="bhsd"', {"q": zeros(2, 4, 1, 64), **caches(2, 2, 10, 64)}),
    (ValueError, "cache_lens must lie between 0 and the cache's capacity, 10; got 11", {"cache_lens": [11, 1]}),
    (ValueError, "cache_lens must have one value, or one per sequence", {"cache_lens": [1, 1, 1]}),
    (ValueError, r"draft_mask must have shape \(B, Lq, Lq\)", {"draft_mask": zeros(2, 3, 10, dtype=bool)}),
    (TypeError, "draft_mask must have dtype bool or an integer type", {"draft_mask": zeros(2, 3, 3)}),
    (ValueError, "a token has position 9", {"cache_lens": None, "rotary": (zeros(9, 4), zeros(9, 4))}),
    (ValueError, "num_splits must be at least 1", {"num_splits": 0}),
    (TypeError, "num_splits must be an int", {"num_splits": 2.0}),
    (ValueError, "num_splits must be None", {"num_splits": 2, "batch_invariant": True}),
    (ValueError, "an open side is None", {"window": (-1, -1)}),
    (ValueError, "out must have shape", {"out": zeros(2, 4, 3, 64)}),
]
APPEND = [
    (TypeError, "k_cache must be a CuPy, NumPy", {"k_cache": [[0.0]]}),
    (TypeError, "start must hold integers", {"start": None}),
    (ValueError, "start must be at least 0, got -1", {"start": [-1, 0]}),
    (ValueError, "k and v must have the same shape", {"v": zeros(2, 4, 2, 64)}),
    (ValueError, "v and v_cache must have the same head size", {"v": zeros(2, 3, 2, 32)}),
    (ValueError, "k must have k_cache's 2 heads, got 4", {"k": zeros(2, 3, 4, 64), "v": zeros(2, 3, 4, 64)}),
    (ValueError, "between 0 and k's length, 6", {"k": zeros(6, 2, 64), "v": zeros(6, 2, 64), "cu_seqlens": [0, 1, 7]}),
    (ValueError, "k_cache must not overlap itself", {"k_cache": np.broadcast_to(zeros(10, 2, 64), (2, 10, 2, 64))}),
]


@pytest.mark.parametrize(
    ("function", "error", "message", "changes"),
    [(decode, *case) for case in SHARED + DECODE] + [(append, *case) for case in SHARED + APPEND],
)
def test_bad_arguments(function, error, message, changes):
    with pytest.raises(error, match=message):
        function(**changes)


OUT, LSE = zeros(2, 3, 4, 8), zeros(2, 4, 3, dtype=np.float32)


@pytest.mark.parametrize(
    ("error", "message", "outs", "lses"),
    [
        (TypeError, "outs must be a list or tuple", np.stack([OUT, OUT]), [LSE, LSE]),
        (ValueError, "at least 1; got 0 and 0", [], []),
        (ValueError, "same number of parts", [OUT, OUT], [LSE]),
        (TypeError, r"lses\[1\] must be a NumPy array, as outs\[0\] is", [OUT, OUT], [LSE, 0.0]),
        (ValueError, r"outs\[1\] must have the shape of outs\[0\]", [OUT, OUT[:1]], [LSE, LSE]),
        (ValueError, r"lses\[0\] must have shape \(..., Hq, Lq\) = \(2, 4, 3\)", [OUT], [LSE.swapaxes(1, 2)]),
        (TypeError, r"outs\[0\] must have dtype", [OUT.astype(int)], [LSE]),
        (ValueError, "at least 2 axes", [zeros(8)], [LSE]),
    ],
)
def test_bad_parts(error, message, outs, lses):
    with pytest.raises(error, match=message):
        cuflash.merge(outs, lses)


def test_a_read_only_cache_is_decoded_but_not_appended_to():
    k_cache, v_cache = caches(2, 10, 2, 64).values()
    v_cache.flags.writeable = False
    decode(k_cache=k_cache, v_cache=v_cache)
    for wrap in (np.asarray, Foreign):
        with pytest.raises(ValueError, match="v_cache must be writeable"):
            append(k_cache=wrap(k_cache), v_cache=wrap(v_cache), k=np.ones((2, 3, 2, 64), np.float16))
    assert not k_cache.any()


@pytest.mark.parametrize("kind", [kind for kind in EVERYWHERE if "jax" not in str(kind) and "dlpack" not in str(kind)])
def test_written_arrays_share_no_element_with_others(kind):
    both, new, q = convert(kind, (zeros(2, 11, 2, 128), zeros(2, 3, 2, 64), zeros(2, 11, 2, 64)))
    left, right = both[..., :64], both[..., 64:]
    cuflash.append(left, right, new, new, 0)
    for k_cache, v_cache in ((left, left), (left[:, 1:], left[:, :-1]), (left, both[..., 32:96])):
        with pytest.raises(ValueError, match=r"k_cache must not overlap .* v_cache"):
            cuflash.append(k_cache, v_cache, new, new, 0)
    with pytest.raises(ValueError, match=r"v_cache must not overlap .* with v$"):
        cuflash.append(left, right, new, right[:, 1:4], 0)
    with pytest.raises(ValueError, match=r"out must not overlap .* v_cache"):
        cuflash.decode(q, left, right, out=right)


@pytest.mark.parametrize("kind", EVERYWHERE)
def test_cuflash_check_reports_what_is_otherwise_clamped_or_dropped(kind, monkeypatch):
    monkeypatch.setenv("CUFLASH_CHECK", "1")
    paged = {**caches(4, 4, 2, 64), "block_table": np.array([[0, 1, -1], [-1, 2, 3]]), "kind": kind}
    lengths = np.array([8, 10])
    # Entries past the end, before the window or outside the key range are not in use.
    decode(**paged, cache_lens=lengths, window=(3, 0))
    decode(**paged, cache_lens=lengths, key_range=(np.array([[0], [4]]), None))
    append(**paged, start=np.array([5, 4]))
    for function, message, changes in (
        (decode, r"block_table\[1, 0\] is in use", {"cache_lens": lengths, "window": (4, 0)}),
        (decode, "cache_lens must lie between", {"cache_lens": lengths + 3}),
        (decode, "position 10", {"cache_lens": lengths + 1, "rotary": ROTARY}),
        (append, r"block_table\[0, 2\] is in use", {"start": np.array([6, 4])}),
        (append, "must fit the cache's capacity, 12; got 13", {"start": np.array([0, 10])}),
        (append, "start must be at least 0", {"start": np.array([-1, 4])}),
    ):
        with pytest.raises(ValueError, match=message):
            function(**paged, **changes)
