"""`decode` against the reference, and what must not change its result."""

import itertools

import numpy as np
import pytest
from support.accuracy import assert_same_bits
from support.backends import unchecked
from support.cache_cases import CACHE_STORAGES, CacheCase
from support.cache_truth import FP8, check_decode
from support.storage import poisoned
from support.variants import (
    ALL_PAGED,
    ALL_SPLIT,
    CACHE_OPTIONS,
    CACHE_POOL,
    CAPPED_FP8,
    DENSE_CACHE,
    FP8_CACHE,
    LARGE_CAPPED_FP8,
    LARGE_FP8,
    MIXED,
    PAGED,
    SLIDING,
    SLOPED_FP8,
    variant,
)


def check_case(backend, case, **changes):
    *arrays, options = case.decode()
    return check_decode(backend, *arrays, **options | changes)


def run(backend, *arrays, **options):
    return dict(zip(("out", "lse"), backend.decode(*arrays, return_lse=True, **options), strict=True))


@pytest.mark.parametrize("variant", CACHE_POOL)
def test_one_token_on_a_ragged_batch(backend, variant):
    check_case(backend, CacheCase(variant, (1,) * 5, (1100, 1, 0, 257, 64)))


@pytest.mark.parametrize("variant", CACHE_POOL)
def test_long_prompt_chunks(backend, variant):
    counts, lengths = (
        ((1, 290, 0, 1, 140, 3), (400, 450, 9, 1, 140, 77)) if "packed" in variant else ((270,) * 2, (270, 401))
    )
    check_case(backend, CacheCase(variant, counts, lengths, kv_heads=1, group=2, seed=1))


@pytest.mark.parametrize(
    "variant",
    [PAGED, MIXED, *(variant("float16", sizes, "causal paged") for sizes in [(24, 40), (184, 136), (40, 200), 256])],
)
@pytest.mark.parametrize("page_size", [1, 7])
def test_long_prompt_chunks_on_small_pages(backend, variant, page_size):
    check_case(backend, CacheCase(variant, (200, 200), (200, 333), kv_heads=2, group=2, page_size=page_size, seed=2))


@pytest.mark.parametrize(
    "variant", [FP8_CACHE, LARGE_FP8, SLOPED_FP8, variant("float16", (48, 64), "causal paged fp8")]
)
@pytest.mark.parametrize("page_size", [3, 16])
def test_long_prompt_chunks_on_fp8_pages_with_any_scales(backend, variant, page_size):
    """The softmax takes on each row's power of two and the keys' scale, whatever their size and sign."""
    case = CacheCase(variant, (70, 70), (70, 433), kv_heads=3, group=1, page_size=page_size, stray_pages=True)
    q, *arrays, options = case.decode()
    q = q.copy()
    q[:, 3], q[:, 4], q[:, 5] = 0, q[:, 4] / 4096, q[:, 5] * 4096
    options["k_scale"] = np.array([-0.02, 0, 0.3], np.float32)
    check_decode(unchecked(backend), q, *arrays, normal=False, **options)


@pytest.mark.parametrize("variant", [FP8_CACHE])
@pytest.mark.parametrize("power", [-30, -9, -8, 8, 9, 30])
def test_long_queries_over_fp8_keep_their_digits_where_rows_leave_the_quick_conversion(backend, variant, power):
    """The rows' largest values lie around 2^-7 or 2^10, or far beyond, and the keys' scale makes up for it."""
    q, *arrays, options = CacheCase(variant, (70,), (100,), kv_heads=1, group=1).decode()
    options["k_scale"] = options["k_scale"] * 2.0**-power
    check_decode(backend, q * q.dtype.type(2.0**power), *arrays, **options)


@pytest.mark.parametrize("variant", [LARGE_FP8])
@pytest.mark.parametrize("count", [40, 140])
def test_one_tile_after_another_on_the_widest_single_rows_of_fp8(backend, variant, count):
    """Blocks of a small card take many tiles. Some have one step, and some leave a warpgroup without rows."""
    check_case(backend, CacheCase(variant, (count,) * 3, (count, 333, count + 24), kv_heads=4, group=1, page_size=1))


@pytest.mark.parametrize("variant", [LARGE_CAPPED_FP8])
@pytest.mark.parametrize("scale", [0.06, 1.0])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_capped_prompt_chunks_on_the_widest_single_rows_of_fp8(backend, variant, scale, group):
    """At the larger scale, later steps outgrow their anchors, in a single block after it computed weights early."""
    case = CacheCase(variant, (70, 70), (70, 433), kv_heads=1, group=group, page_size=1)
    check_case(backend, case, normal=False, softcap=50.0, scale=scale)


@pytest.mark.parametrize("variant", [variant("float16", 256, "causal paged fp8 softcap alibi")])
@pytest.mark.parametrize("group", [1, 4])
def test_two_score_options_on_the_widest_single_rows_of_fp8(backend, variant, group):
    check_case(backend, CacheCase(variant, (40,), (200,), kv_heads=1, group=group, page_size=1))


@pytest.mark.parametrize("variant", [variant("bfloat16", 128, "causal paged fp8 softcap alibi")])
@pytest.mark.parametrize("softcap", [3.0, 1e19, 1e33])
@pytest.mark.parametrize(("key_power", "scale_power"), [(-9, -3), (90, -102)])
def test_alibi_beside_a_cap_of_any_size_over_fp8(backend, variant, softcap, key_power, scale_power):
    """The keys' scale or the scores' is tiny, and must not be divided by a huge cap before it meets a product."""
    q, *arrays, options = CacheCase(variant, (70,), (200,), kv_heads=1, group=1).decode()
    options |= {"k_scale": options["k_scale"] * 2.0**key_power, "scale": 2.0**scale_power, "softcap": softcap}
    check_decode(backend, q * q.dtype.type(2.0**7), *arrays, **options)


@pytest.mark.parametrize("variant", [SLOPED_FP8])
@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.parametrize(
    ("key_scale", "scale"),
    [(1e-35, 0.1), (1e-19, 1e19), (1e19, 2e-20), (1e-37, 1e19), (0.01, 0.0), (0.01, -0.1)],
)
def test_alibi_over_fp8_outlasts_scales_of_any_size(backend, variant, count, key_scale, scale):
    """Its slopes are divided by what multiplies the products. Every third query is zero."""
    q, *arrays, options = CacheCase(variant, (count,), (200,), kv_heads=1, group=1).decode()
    q = q.copy()
    q[:, ::3] = 0
    check_decode(backend, q, *arrays, normal=False, **options | {"k_scale": key_scale, "scale": scale})


@pytest.mark.parametrize("variant", [CAPPED_FP8])
@pytest.mark.parametrize("scale", [1e30, -1e30])
def test_a_zero_product_over_fp8_stays_zero_under_a_cap_that_all_others_reach(backend, variant, scale):
    q, k_cache, *arrays, options = CacheCase(variant, (70,), (100,), kv_heads=1, group=1).decode()
    k_cache[:, 3] = 0
    q = np.sign(q) * q.dtype.type(1e15)
    check_decode(backend, q, k_cache, *arrays, normal=False, **options | {"scale": scale})


@pytest.mark.parametrize(
    "variant",
    [
        variant("float16", sizes, options)
        for sizes in [(208, 80), (80, 208), (64, 192), (32, 32), (224, 208), (240, 256), (256, 256)]
        for options in ("causal fp8", "causal paged fp8")
    ],
)
def test_long_prompt_chunks_on_fp8_rows_of_other_widths(backend, variant):
    case = CacheCase(variant, (50, 50), (50, 333), kv_heads=2, group=1, page_size=5, storage="interleaved")
    check_case(backend, case)


@pytest.mark.parametrize("variant", [variant("bfloat16", 240, f"causal fp8 alibi {more}") for more in ("", "paged")])
def test_long_prompt_chunks_on_single_rows_that_boxes_could_bring(backend, variant):
    check_case(backend, CacheCase(variant, (50, 50), (50, 333), kv_heads=4, group=2, page_size=16))


@pytest.mark.parametrize(
    "variant",
    [
        variant("bfloat16", size, f"causal paged packed window fp8 {more}")
        for size, more in [(128, ""), (128, "softcap"), (256, ""), (256, "softcap")]
    ],
)
@pytest.mark.parametrize("page_size", [8, 48, 64])
def test_long_prompt_chunks_on_fp8_boxes_of_each_height(backend, variant, page_size):
    """Boxes straddle the window's edge and the sequences' ends. Slots past the ends and earlier pages hold NaN."""
    case = CacheCase(variant, (150, 40), (533, 41), kv_heads=2, group=1, page_size=page_size, layout="bhsd")
    for seed in range(3):
        check_case(backend, case.but(seed=seed))
    check_case(unchecked(backend), case.but(layout="bshd", stray_pages=True, seed=3))


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize("num_splits", [None, 3])
def test_cut_keys_when_each_tile_of_rows_has_a_window_of_its_own(backend, variant, num_splits):
    case = CacheCase(variant, (30,), (1500,), kv_heads=1, group=8)
    check_case(backend, case, window=(700, None), num_splits=num_splits)


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize("page_size", [1, 3, 8, 24, 64, 256, 1000])
def test_page_sizes(backend, variant, page_size):
    for count, layout in ((1, "bhsd"), (150, "bshd")):
        check_case(backend, CacheCase(variant, (count,) * 2, (530, 161), group=1, page_size=page_size, layout=layout))


@pytest.mark.parametrize("variant", [PAGED, FP8_CACHE])
def test_cache_storages(backend, variant):
    for storage, layout in zip(CACHE_STORAGES, itertools.cycle(("bshd", "bhsd"))):
        check_case(backend, CacheCase(variant, (2, 2), (300, 35), storage=storage, layout=layout))


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize("group", [1, 6, 7, 13, 16, 32, 71])
def test_query_heads_per_kv_head(backend, variant, group):
    for count in (1, 5):
        check_case(backend, CacheCase(variant, (count,) * 2, (200, 35), group=group))


@pytest.mark.parametrize("variant", [variant("bfloat16", (80, 72), "causal alibi sinks"), FP8_CACHE, ALL_SPLIT])
@pytest.mark.parametrize(("kv_heads", "count", "num_splits"), [(12, 1, None), (6, 9, 3)])
def test_narrow_heads_that_are_read_together_stay_apart(backend, variant, kv_heads, count, num_splits):
    case = CacheCase(variant, (count,) * 2, (700, 35), kv_heads=kv_heads, group=3, num_splits=num_splits, seed=1)
    q, k, v, lengths, options = case.decode()
    if "fp8" in variant:
        options["k_scale"] = options["v_scale"] = np.linspace(0.02, 0.2, kv_heads, dtype=np.float32)
    clean = check_decode(backend, q, k, v, lengths, normal=False, **options)["out"]
    k[:, :, 1] = v[:, :, 1] = 0x7F if "fp8" in variant else np.nan
    spoiled, others = unchecked(backend).decode(q, k, v, lengths, **options), np.arange(3 * kv_heads) // 3 != 1
    assert_same_bits({"out": spoiled[..., others, :]}, {"out": clean[..., others, :]})


@pytest.mark.parametrize("variant", [DENSE_CACHE, MIXED])
def test_any_number_of_splits_agrees_to_rounding(backend, variant):
    for num_splits in (1, 2, 3, 7, 64, 1000, 2**40):
        check_case(backend, CacheCase(variant, (2, 2, 2), (900, 130, 1), kv_heads=1, num_splits=num_splits))


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize("count", [1, 3])
def test_batch_invariant_gives_a_long_sequence_the_same_bits_among_short_ones(backend, variant, count):
    lengths = (40, 20_000 if backend.on_gpu else 2500, *range(3, 300, 17))
    q, k, v, lengths, options = CacheCase(variant, (count,) * len(lengths), lengths, kv_heads=1).decode()
    table = options.pop("block_table")
    together = run(backend, q, k, v, lengths, block_table=table, batch_invariant=True, **options)
    for chosen in ([1], [0], [5, 1, 0]):
        narrow = table[chosen, : (table[chosen] >= 0).sum(1).max()]
        apart = run(backend, q[chosen], k, v, lengths[chosen], block_table=narrow, batch_invariant=True, **options)
        assert_same_bits(apart, {name: x[chosen] for name, x in together.items()})


@pytest.mark.parametrize("variant", [MIXED])
def test_batch_invariant_gives_packed_sequences_the_same_bits_beside_a_prompt(backend, variant):
    q, k, v, lengths, options = CacheCase(variant, (1, 200, 4), (1300, 330, 600), kv_heads=1).decode()
    options["batch_invariant"] = True
    together = run(backend, q, k, v, lengths, **options)
    for sequence, (first, stop) in enumerate(itertools.pairwise(options["cu_seqlens_q"])):
        alone = {"block_table": options["block_table"][[sequence]], "cu_seqlens_q": np.array([0, stop - first])}
        apart = run(backend, q[first:stop], k, v, lengths[[sequence]], **options | alone)
        assert_same_bits(apart, {"out": together["out"][first:stop], "lse": together["lse"][:, first:stop]})


@pytest.mark.parametrize("variant", [DENSE_CACHE, PAGED, SLIDING, FP8_CACHE, ALL_PAGED])
def test_nan_in_unused_slots_and_in_pages_outside_the_window_changes_no_bit(backend, variant):
    cases = [
        CacheCase(variant, (1, 1), (32, 125)),
        CacheCase(variant, (2, 2), (13, 700), page_size=4, seed=1),
        CacheCase(variant, (140, 140), (141, 555), kv_heads=1, group=1, seed=2),
    ]
    for case in cases:
        (*zeroed, options), (*filled, _) = case.decode(unused=0), case.decode(unused=np.nan)
        assert_same_bits(run(backend, *filled, **options), run(backend, *zeroed, **options))


@pytest.mark.parametrize("variant", [DENSE_CACHE])
def test_no_lengths_mean_the_capacity_and_one_length_serves_all(backend, variant):
    q, k, v, _ = variant.inputs(2, 150, batch=(2,), heads=(8, 2))
    for cache_lens in (None, 77, np.array(77)):
        check_decode(backend, q, k, v, cache_lens)


@pytest.mark.parametrize("variant", [DENSE_CACHE])
def test_values_may_be_a_view_of_the_keys(backend, variant):
    q, k, _, _ = variant.inputs(1, 150, batch=(2,), heads=(4, 1))
    check_decode(backend, q, k, k, np.array([150, 9]))


@pytest.mark.parametrize("variant", [PAGED])
def test_sequences_may_share_pages_and_out_may_be_given(backend, variant):
    q, k, v, _, options = CacheCase(variant, (1, 1), (200, 5)).decode()
    options["block_table"] = options["block_table"][[0, 0]]
    expected = check_decode(backend, q, k, v, np.array([200, 90]), **options)["out"]
    out = poisoned((*q.shape[:-1], 2 * q.shape[-1]), q.dtype)[..., : q.shape[-1]]
    backend.decode(q, k, v, np.array([200, 90]), out=out, **options)
    assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("variant", [FP8_CACHE])
@pytest.mark.parametrize("count", [1, 40])
def test_every_fp8_value_is_read_exactly(backend, variant, count):
    codes = np.arange(256, dtype=np.uint8).reshape(2, 1, 1, 128)
    codes[np.isnan(codes.view(FP8))] = 0
    q = variant.inputs(count, 1, batch=(2,), heads=(4, 1))[0]
    out = backend.decode(q, 0 * codes, codes, block_table=np.array([[0], [1]]), v_scale=0.5, causal=False)
    np.testing.assert_array_equal(out.astype(float), np.broadcast_to(codes.view(FP8).astype(float) / 2, out.shape))


def test_the_pool_has_every_pair_of_options_and_every_dtype():
    for pair in map(set, itertools.combinations(CACHE_OPTIONS, 2)):
        assert any(pair <= variant.options for variant in CACHE_POOL), pair
    for option in CACHE_OPTIONS:
        assert any(option not in variant for variant in CACHE_POOL), option
    assert {variant.dtype for variant in CACHE_POOL} == {"float16", "bfloat16", "float32", "float64"}
