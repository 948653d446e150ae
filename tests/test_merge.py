"""`merge` against float64, and against attention over all the keys."""

import numpy as np
import pytest
from support.accuracy import Truth
from support.cache_truth import assert_merged
from support.storage import STORAGES, stored
from support.variants import CAUSAL, dtype_named

from cuflash import reference


def parts(dtypes, shape, rows, seed=0):
    """A fifth of the rows are empty."""
    rng = np.random.default_rng(seed)
    outs = [rng.standard_normal(shape).astype(dtype_named(dtype)) for dtype in dtypes]
    lses = [rng.normal(0, 3, rows).astype(np.float64 if dtype == "float64" else np.float32) for dtype in dtypes]
    for lse in lses:
        lse[rng.random(rows) < 0.2] = -np.inf
    return outs, lses


def check(backend, outs, lses, **options):
    out, lse = backend.merge(outs, lses, **options)
    assert_merged(out, lse, outs, lses, **options)
    return out, lse


@pytest.mark.parametrize(
    ("shape", "rows", "layout"),
    [
        ((2, 37, 3, 64), (2, 3, 37), "bshd"),
        ((2, 3, 37, 46), (2, 3, 37), "bhsd"),
        ((2, 3, 5, 2, 512), (2, 3, 2, 5), "bshd"),
        ((300, 3, 1), (3, 300), "bhsd"),
        ((37, 128), (1, 37), "bshd"),
        ((0, 4, 2, 8), (0, 2, 4), "bshd"),
        ((2, 0, 2, 8), (2, 2, 0), "bshd"),
    ],
)
def test_shapes(backend, shape, rows, layout):
    check(backend, *parts(["bfloat16"] * 2, shape, rows), layout=layout)


@pytest.mark.parametrize(
    ("dtypes", "widest"),
    [
        (["float16"], "float16"),
        (["float16"] * 70, "float16"),
        (["float16", "bfloat16"], "float32"),
        (["bfloat16", "float32", "bfloat16"], "float32"),
        (["float16", "float64"], "float64"),
    ],
    ids=["one", "many", "both halves", "single", "double"],
)
def test_the_result_has_the_widest_dtype(backend, dtypes, widest):
    out, lse = check(backend, *parts(dtypes, (2, 9, 3, 64), (2, 3, 9)))
    assert (out.dtype.name, lse.dtype.name) == (widest, "float64" if widest == "float64" else "float32")


def test_strides(backend):
    outs, lses = parts(["bfloat16"] * 2, (2, 9, 3, 64), (2, 3, 9))
    for storage in STORAGES:
        check(backend, [outs[0], stored(outs[1], storage)], [stored(lses[0], storage), lses[1]])
    check(backend, [outs[0], np.broadcast_to(outs[1][:1, :1], outs[1].shape)], lses)


def test_an_empty_part_changes_nothing_and_only_empty_parts_give_an_empty_row(backend):
    (out,), (lse,) = parts(["bfloat16"], (2, 9, 3, 64), (2, 3, 9))
    lse[np.isinf(lse)] = 1e4
    garbage, empty = np.full_like(out, np.nan), np.full_like(lse, -np.inf)
    for order in (1, -1):
        found = backend.merge([garbage, out][::order], [empty, lse][::order])
        assert [x.tobytes() for x in found] == [out.tobytes(), lse.tobytes()]
    found = backend.merge([garbage, out], [empty, empty])
    assert not found[0].any()
    assert (found[1] == -np.inf).all()


def test_large_lse(backend):
    outs, lses = parts(["bfloat16"] * 2, (2, 9, 3, 64), (2, 3, 9))
    for offset in (1e4, -1e4):
        check(backend, outs, [lse + np.float32(offset) for lse in lses])
    out, _ = backend.merge(outs, [np.full_like(lse, 3e38) for lse in lses])
    np.testing.assert_allclose(out.astype(float), (outs[0].astype(float) + outs[1].astype(float)) / 2, rtol=2**-8)


def test_large_lse_in_more_parts_than_one_launch_takes(backend):
    outs, lses = parts(["float32"] * 40, (2, 9, 3, 64), (2, 3, 9))
    for lse in lses[:20]:
        lse[0] = -np.inf
    check(backend, outs, [lse + np.float32(9000) for lse in lses])


def test_blocks_of_keys_merge_into_attention_over_all_of_them(backend):
    q, k, v, _ = CAUSAL.inputs(90, 100, batch=(2,), heads=(4, 2))
    sinks, outs, lses = np.arange(4.0), [], []
    for first, stop in ((0, 30), (30, 95), (95, 100)):
        options = {"causal": True, "q_offset": 10 - first, "sinks": sinks if first == 30 else None}
        out, lse = reference.attention(q, k[:, first:stop], v[:, first:stop], return_lse=True, **options)
        outs.append(out.astype(q.dtype))
        lses.append(lse.astype(np.float32))
    out, lse = backend.merge(outs, lses)
    Truth(q, k, v, causal=True, sinks=sinks).check({"out": out, "lse": lse})
