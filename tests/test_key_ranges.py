"""The keys that kernels visit for `key_range`: in a tile of queries, all from its lowest start to its highest stop."""

import numpy as np
import pytest
from support.accuracy import assert_same_bits, check
from support.cache_truth import FP8, check_decode
from support.variants import variant

RANGED = variant("bfloat16", 128, "key_range")
RANGED_PACKED = variant("float16", 64, "packed key_range")


def far_apart(queries):
    """Runs of 64 queries see late keys, early ones, none, and some between. Single queries reach further."""
    start = np.resize([600, 10, 400, 300], queries // 64 + 1).repeat(64)[:queries]
    stop = start + np.resize([70, 50, 0, 1], queries // 64 + 1).repeat(64)[:queries]
    start[63], stop[64] = 511, 129
    return start.astype(np.int32), stop.astype(np.int32)


@pytest.mark.parametrize("variant", [RANGED])
@pytest.mark.parametrize("causal", [False, True])
def test_ranges_that_leave_gaps_within_a_tile(backend, variant, causal):
    start, stop = far_apart(330)
    check(backend, *variant.inputs(330, 700, heads=(2, 1)), key_range=(start[None], stop[None]), causal=causal)


@pytest.mark.parametrize("variant", [RANGED_PACKED])
def test_ranges_of_packed_sequences_that_begin_anywhere(backend, variant):
    edges = {"cu_seqlens_q": np.array([0, 63, 63, 200, 330]), "cu_seqlens_k": np.array([0, 650, 660, 1300, 1640])}
    check(backend, *variant.inputs(330, 1640, batch=(), heads=(1, 1)), key_range=far_apart(330), **edges)


@pytest.mark.parametrize("variant", [variant("float16", size, "causal paged fp8 key_range") for size in (64, 128, 256)])
@pytest.mark.parametrize("page_size", [1, 16])
def test_ranges_over_fp8_pages(backend, variant, page_size):
    q, k, v, _ = variant.inputs(270, 704, batch=(1,), heads=(4, 1))
    k, v = (part.astype(FP8).view(np.uint8).reshape(-1, page_size, *part.shape[2:]) for part in (k, v))
    start, stop = far_apart(270)
    options = {"block_table": np.arange(len(k), dtype=np.int32)[None, ::-1], "k_scale": 0.5, "v_scale": 1.0}
    check_decode(backend, q, k, v, np.array([704]), key_range=(start[None], stop[None]), **options)


@pytest.mark.parametrize("variant", [RANGED])
def test_values_far_from_every_range_are_not_multiplied(backend, variant):
    q, k, v, _ = variant.inputs(150, 1500, batch=(1,), heads=(1, 1))
    start = 600 + np.arange(150, dtype=np.int32)[None]
    clean = check(backend, q, k, v, key_range=(start, start + 100))
    v[:, :450] = v[:, 1030:] = np.nan
    assert_same_bits(backend.results(q, k, v, key_range=(start, start + 100)), clean)
