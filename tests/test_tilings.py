"""What lengths choose, and that every choice gives the right result."""

import dataclasses

import numpy as np
import offline
import pytest
from support.accuracy import assert_same_bits, check
from support.backends import Direct, available
from support.cache_cases import CacheCase
from support.cache_truth import FP8, check_decode
from support.dry_run import DryRun
from support.variants import (
    CAPPED_FP8,
    CAUSAL,
    FP8_AFTER_LEADS,
    FP8_CACHE,
    FULL,
    LARGE_BUSY_FP8,
    LARGE_CAPPED_FP8,
    LARGE_FP8,
    LARGE_SLOPED_FP8,
    MIXED,
    NARROW_FP8,
    PAGED,
    SLOPED_FP8,
    SMALL_FP8,
    variant,
)

import cuflash
from cuflash._gpu import decode_tiling, hopper_choice, params, row_reach, schedule

# Those that remember no plan.
HOPPER = [one for one in available() if isinstance(one, Direct) and one.family == "hopper"]
on_hopper = pytest.mark.parametrize(
    "backend", [pytest.param(one, marks=[pytest.mark.gpu] * one.on_gpu, id=one.name) for one in HOPPER]
)
CAPPED_PAGES = [variant("bfloat16", 128, f"causal paged softcap window {more}") for more in ("", "fp8")]


def launched_by(function, shapes, **options):
    """The programs that a call would run on an H100."""
    framework, launched = DryRun(), []
    framework.card.load = lambda program: lambda *_: launched.append(program)
    arrays = [np.broadcast_to(np.zeros(shape[-1], "e" if len(shape) == 4 else "f"), shape) for shape in shapes]
    function(*framework.own(arrays), **options)
    return {program.name: program for program in launched}


def launched_over_fp8(q_shape, keys, page_size, kv_heads, **options):
    """The forward program for prompts over pages. Each float16 of the dry run's cache stands for two values."""
    batch, _, _, size = q_shape
    pages = keys // page_size

    def decode(q, cache):
        table = np.zeros((batch, pages), np.int32).view(type(q))
        cuflash.decode(q, *[cache.view(np.uint8)] * 2, block_table=table, k_scale=1.0, v_scale=1.0, **options)

    return launched_by(decode, (q_shape, (batch * pages, page_size, kv_heads, size // 2)))["forward_hopper"]


@pytest.fixture(params=[0, 1, 2], ids=["usual", "low", "tall"])
def tiled(backend, request, monkeypatch):
    """The backend, held to one of the forward tilings."""
    monkeypatch.setattr(hopper_choice, "fastest", lambda _, tilings: tilings[request.param])
    return backend


@pytest.fixture(params=[0, -1], ids=["first", "last"])
def first_or_last(backend, request, monkeypatch):
    """The same, where there are fewer to choose from."""
    monkeypatch.setattr(hopper_choice, "fastest", lambda _, tilings: tilings[request.param])
    return backend


@on_hopper
@pytest.mark.parametrize("variant", [CAUSAL, FULL])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_every_forward_tiling_on_its_edges(tiled, variant, group):
    for q_length, kv_length, offset in [(1, 70, 69), (257, 257, 0), (450, 333, -117), (450, 530, 5), (193, 600, -200)]:
        q, k, v, _ = variant.inputs(q_length, kv_length, heads=(group, 1))
        check(tiled, q, k, v, causal=True, q_offset=offset)
    check(tiled, q, k, v)


@on_hopper
@pytest.mark.parametrize("variant", [PAGED, MIXED])
def test_every_forward_tiling_over_pages_of_which_some_are_missing(tiled, variant):
    *arrays, options = CacheCase(variant, (270, 270), (270, 601), kv_heads=1, group=1, stray_pages=True).decode()
    check_decode(tiled, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [MIXED, FP8_CACHE, SLOPED_FP8, *CAPPED_PAGES])
@pytest.mark.parametrize(("group", "page_size"), [(1, 1), (2, 1), (2, 16)])
def test_the_first_and_last_tiling_over_pages_that_few_heads_share(first_or_last, variant, group, page_size):
    """Two heads that share a tall tile meet inside a warpgroup."""
    case = CacheCase(variant, (137, 137), (137, 450), kv_heads=1, group=group, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(first_or_last, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [LARGE_FP8, LARGE_CAPPED_FP8, LARGE_BUSY_FP8, LARGE_SLOPED_FP8])
@pytest.mark.parametrize(
    ("group", "count", "pairs", "has_counter"),
    [(1, 290, 1, True), (2, 140, 1, True), (3, 70, 2, True), (4, 40, 2, True), (4, 70, 3, False), (6, 70, 2, True)],
)
def test_pairs_of_blocks_take_tile_after_tile(backend, variant, group, count, pairs, has_counter, monkeypatch):
    """Some tiles have one step or keys with no page, and some packed tickets have no rows.

    In an odd group the blocks take different tokens, and one of them may get none.
    """
    chosen = []
    monkeypatch.setattr(hopper_choice, "fastest", lambda _, tilings: chosen.append(tilings[group % 2]) or chosen[-1])
    monkeypatch.setattr(backend.device, "multiprocessors", 2 * pairs + 1)
    if not has_counter:
        monkeypatch.setattr(backend.device, "ticket_counter", lambda stream: -1)
    counts = (count, 1, count + 7) if "packed" in variant else (count,) * 3
    case = CacheCase(variant, counts, (count, 99, 333), group=group, page_size=3, stray_pages=True, seed=group)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, **options)
    assert [tiling.cluster_blocks for tiling in chosen] == [2]


@on_hopper
@pytest.mark.parametrize(
    ("variant", "group", "page_size", "borrows"),
    [
        (NARROW_FP8, 4, 16, True),
        (NARROW_FP8, 1, 3, True),
        (variant("float16", 96, "causal paged packed fp8"), 2, 1, True),
        (variant("bfloat16", (48, 96), "causal paged fp8"), 3, 4, False),
        (variant("bfloat16", 80, "causal paged"), 4, 1, False),
    ],
)
def test_long_steps_in_a_shared_ring_take_tile_after_tile(backend, variant, group, page_size, borrows, monkeypatch):
    """The output may leave through the stage of the last keys, whose next rows must wait for that."""
    chosen = []
    monkeypatch.setattr(hopper_choice, "fastest", lambda _, tilings: chosen.append(tilings[1]) or tilings[1])
    monkeypatch.setattr(backend.device, "multiprocessors", 2)
    counts = (210, 1, 40) if "packed" in variant else (210,) * 3
    case = CacheCase(variant, counts, (210, 99, 555), kv_heads=1, group=group, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, **options)
    assert [(one.tile_keys, one.stages, one.borrows_outboxes) for one in chosen] == [(96, 3, borrows)]


@on_hopper
@pytest.mark.parametrize("variant", [MIXED, FP8_CACHE])
def test_rows_are_found_in_larger_units_and_through_a_reversed_table(backend, variant, monkeypatch):
    """Only a cache of more than 64 GiB needs such units."""
    monkeypatch.setattr(row_reach, "_CHUNK_SHIFT", 7)
    *arrays, options = CacheCase(variant, (70, 70), (70, 333), group=4, page_size=4).decode()
    options["block_table"] = np.asfortranarray(options["block_table"][:, ::-1])[:, ::-1]
    check_decode(backend, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [PAGED, MIXED, SMALL_FP8, FP8_CACHE, LARGE_FP8])
@pytest.mark.parametrize(("group", "page_size"), [(2, 1), (6, 1), (8, 1), (8, 16)])
def test_heads_that_share_a_tile_keep_their_own_rows_and_sinks(backend, variant, group, page_size):
    """The first tile of each starts before its first token, or if they are packed the last ends after its last."""
    case = CacheCase(variant, (137, 137), (137, 230), kv_heads=2, group=group, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, sinks=np.linspace(0, 6, 2 * group, dtype=np.float32), **options)


@on_hopper
@pytest.mark.parametrize("variant", [variant("bfloat16", sizes, "causal paged fp8") for sizes in [80, (160, 208), 224]])
@pytest.mark.parametrize("page_size", [1, 8, 16, 32])
def test_fp8_rows_that_end_in_a_stub(backend, variant, page_size):
    case = CacheCase(variant, (50, 50), (50, 333), kv_heads=2, group=1, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", FP8_AFTER_LEADS)
@pytest.mark.parametrize(("group", "storage"), [(1, "compact"), (2, "side by side")])
def test_fp8_heads_after_every_lead(first_or_last, variant, group, storage, monkeypatch):
    """A block takes heads with different leads in turn. With five heads, a head's rows differ in theirs too."""
    monkeypatch.setattr(first_or_last.device, "multiprocessors", 2)
    case = CacheCase(variant, (40, 40), (40, 150), 5, group, page_size=3, storage=storage, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(first_or_last, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [CAUSAL, FULL])
def test_scores_that_outgrow_their_anchor_change_no_other_row(tiled, variant):
    """The keys are walked backwards. Every third row's scores rise all the way: slowly, in leaps or out of range."""
    q, k, v, _ = variant.inputs(70, 700, heads=(1, 1))
    q[..., 0], k[..., 0] = 0, np.linspace(8, 0, 700)[:, None]
    calm = tiled.results(q, k, v)
    q[:, ::3, :, 0] = np.geomspace(4, 30_000, 24)[:, None]
    found = check(tiled, q, k, v, normal=False)
    assert_same_bits({"out": found["out"][:, 1::3]}, {"out": calm["out"][:, 1::3]})


@on_hopper
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        *((sizes, {"softcap": 30.0}) for sizes in [(64, 64), (96, 112), (128, 128), (192, 160)]),
        *((sizes, {"alibi_slopes": np.float32([0.02, -0.03])}) for sizes in [(64, 16), (128, 128)]),
    ],
    ids=str,
)
def test_scores_that_change_in_the_gaps_of_a_product(first_or_last, sizes, options):
    """At the larger scale, and under the rising slope, later steps outgrow their anchors."""
    q, k, v, _ = variant("float16", sizes).inputs(200, 530, heads=(2, 1))
    check(first_or_last, q, k, v, causal=True, **options)
    check(first_or_last, q, k, v, normal=False, scale=1.0, **options)


@on_hopper
@pytest.mark.parametrize("variant", [FP8_CACHE, LARGE_FP8])
def test_scores_over_fp8_that_outgrow_their_anchor_change_no_other_row(backend, variant):
    """Each row has a factor of its own. Every third one's scores rise, from above zero or from far below it."""
    q, k, v, _ = variant.inputs(70, 700, heads=(1, 1))
    v = v.astype(FP8).view(np.uint8)
    options = {"block_table": np.array([[0]]), "k_scale": 0.5, "v_scale": 1.0}
    for lowest in (0, -16):
        q[..., 0], k[..., 0] = 0, np.linspace(lowest + 16, lowest, 700)[:, None]
        arrays = k.astype(FP8).view(np.uint8), v, np.array([700])
        calm = check_decode(backend, q, *arrays, **options)
        q[:, ::3, :, 0] = np.geomspace(4, 30_000, 24)[:, None]
        found = check_decode(backend, q, *arrays, normal=False, **options)
        assert_same_bits({"out": found["out"][:, 1::3]}, {"out": calm["out"][:, 1::3]})


@on_hopper
@pytest.mark.parametrize("variant", [FP8_CACHE, SLOPED_FP8])
def test_queries_of_any_size_over_fp8_keep_their_digits_and_change_no_other_row(backend, variant):
    """Each odd row's largest value is a power of two, or just under one. Even rows have a few values near zero."""
    q, k, v, _ = variant.inputs(128, 100, heads=(1, 1))
    q[:, ::2, :, ::5] *= q.dtype.type(2**-24)
    arrays = k.astype(FP8).view(np.uint8), v.astype(FP8).view(np.uint8), np.array([100])
    options = {"block_table": np.array([[0]]), "k_scale": 0.5, "v_scale": 1.0, "causal": False}
    if "alibi" in variant:
        options["alibi_slopes"] = np.float32([0.02])
    calm = check_decode(backend, q, *arrays, **options)
    usual = q[:, 1::2].astype(np.float32) / 8
    usual[..., 7] = np.resize([1, -1, 255 / 256, -255 / 256], 64)[:, None]
    for power in (-60, -30, -8, -7, 9, 10, 11, 30):
        q[:, 1::2] = usual * 2.0**power
        found = check_decode(backend, q, *arrays, normal=False, **options)
        assert_same_bits({"out": found["out"][:, ::2]}, {"out": calm["out"][:, ::2]})
        assert_same_bits({"lse": found["lse"][..., ::2]}, {"lse": calm["lse"][..., ::2]})
        check_decode(backend, np.repeat(q[:, 1::2], 2, axis=1), *arrays, **options | {"k_scale": 4 * 2.0**-power})


@on_hopper
@pytest.mark.parametrize("variant", [PAGED, MIXED, SMALL_FP8, FP8_CACHE, CAPPED_FP8, LARGE_FP8])
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_block_takes_many_tiles_of_few_steps(backend, variant, page_size):
    """The warps that find tiles, load Q and load rows get as far apart as they can. One sequence has no keys."""
    case = CacheCase(variant, (40,) * 4, (40, 0, 200, 70), kv_heads=2, group=2, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [PAGED])
def test_tiles_over_a_cache_in_groups_of_three_sizes(backend, variant, monkeypatch):
    """Only a cache's tiles are found by the host's divisors. Here the groups have 2, 3, 3 and 4 pairs of heads."""
    with_divisors = schedule._with_divisors

    def regrouped(order):
        order.group, order.last_group = 3, 4
        return with_divisors(order)

    monkeypatch.setattr(schedule, "_with_divisors", regrouped)
    *arrays, options = CacheCase(variant, (270,) * 2, (270, 300), kv_heads=2, group=6, page_size=1).decode()
    check_decode(backend, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [PAGED, MIXED, FP8_CACHE, LARGE_FP8])
@pytest.mark.parametrize("page_size", [8, 24])
def test_pages_that_hold_the_smallest_boxes(backend, variant, page_size):
    case = CacheCase(variant, (140, 140), (140, 333), kv_heads=1, group=1, page_size=page_size, stray_pages=True)
    *arrays, options = case.decode()
    check_decode(backend, *arrays, **options)


@on_hopper
@pytest.mark.parametrize("variant", [PAGED, MIXED, SMALL_FP8, FP8_CACHE, LARGE_FP8])
@pytest.mark.parametrize("key", [3, 100, 299])
def test_one_missing_row_is_hidden_in_its_own_step(backend, variant, key):
    *arrays, options = CacheCase(variant, (40,), (300,), kv_heads=1, group=1, page_size=1).decode()
    options["block_table"][0, key] = -1
    check_decode(backend, *arrays, **options)


@on_hopper
def test_decoding_with_the_single_stage_of_small_cards(backend, monkeypatch):
    choose = decode_tiling.choose
    monkeypatch.setattr(decode_tiling, "choose", lambda *arguments: choose(*arguments)._replace(stages=1))
    *arrays, options = CacheCase(PAGED, (5,) * 3, (5000, 70, 900), stray_pages=True).decode()
    check_decode(backend, *arrays, **options)


@pytest.mark.parametrize(
    ("shape", "options", "rows"),
    [
        ((1, 512, 8, 128), {"causal": True}, 64),
        ((16, 1024, 16, 128), {"causal": True}, 128),
        ((2, 8192, 16, 128), {"window": (255, 0)}, 128),
        ((2, 8192, 16, 128), {"causal": True}, 192),
        ((4, 4096, 16, 128), {}, 128),
        ((4, 4096, 16, 96), {}, 192),
        ((256, 197, 12, 64), {}, 256),
        ((4, 4096, 16, 64), {"softcap": 30.0}, 256),
        ((4, 4096, 16, 64), {"key_range": (5, None)}, 128),
    ],
    ids=str,
)
def test_tiles_are_as_tall_as_pays(shape, options, rows):
    assert launched_by(cuflash.attention, [shape] * 3, **options)["forward_hopper"].constants["tile_queries"] == rows


@pytest.mark.parametrize(
    ("q", "k", "rows"),
    [((1, 1536, 16, 128), (1, 16384, 16, 128), 192), ((2, 4096, 32, 128), (2, 8192, 8, 128), 128)],
    ids=["one wave of tall tiles", "heads that share keys"],
)
def test_the_tiles_of_a_prompt_chunk_on_many_keys(q, k, rows):
    assert launched_by(cuflash.attention, [q, k, k], causal=True)["forward_hopper"].constants["tile_queries"] == rows


@pytest.mark.parametrize(
    ("size", "group", "options", "heads"),
    [
        (64, 8, {"causal": True}, 4),
        (64, 2, {"window": (255, 0)}, 2),
        (128, 6, {"causal": True}, 3),
        (96, 2, {"causal": True}, 2),
        (256, 4, {"causal": True}, 2),
        (64, 7, {"causal": True}, 1),
        (64, 8, {}, 1),
    ],
    ids=str,
)
def test_heads_share_the_tiles_that_meet_an_edge(size, group, options, heads):
    q, k = (16, 1024, 4 * group, size), (16, 1024, 4, size)
    assert launched_by(cuflash.attention, [q, k, k], **options)["forward_hopper"].constants["tile_heads"] == heads


@pytest.mark.parametrize(
    ("given", "key_rows", "heads"), [((), False, 4), (("bias",), False, 8), (("mask",), False, 8), ((), True, 8)]
)
def test_causal_tiles_of_queries_are_sorted_across_many_kv_heads_only_for_a_bias_or_mask(given, key_rows, heads):
    problem = offline.problem(128, given=given, window=(None, 0))
    assert schedule.schedule(problem, offline.OfflineDevice(90), 128, key_rows, 1, 1).group == heads


@pytest.mark.parametrize(("given", "sorted_heads"), [((), 4), (("kv_lens",), 16), (("q_offset",), 16)])
def test_a_prompt_that_may_be_the_first_in_a_roomy_cache_ends_on_its_short_tiles(given, sorted_heads):
    problem = offline.decode_problem(128, tokens=512, group=1, kv_heads=64, window=(None, 0))
    arrays = dict(problem.arrays)
    arrays |= dict.fromkeys(given, arrays.pop("kv_lens"))
    arrays["block_table"] = arrays["block_table"]._replace(shape=(2, 512))
    order = schedule.schedule(dataclasses.replace(problem, arrays=arrays), offline.OfflineDevice(90), 128, False, 1, 1)
    assert order.last_group == sorted_heads


def test_shared_tiles_over_a_roomy_cache_are_tall():
    shapes = (16, 1024, 32, 128), *[(16, 8192, 8, 128)] * 2
    assert launched_by(cuflash.decode, shapes)["forward_hopper"].constants["tile_queries"] == 192


@pytest.mark.parametrize(
    ("group", "batch", "tokens", "keys", "window", "rows"),
    [
        (1, 16, 1024, 1024, None, 192),
        (2, 2, 4096, 8192, None, 192),
        (1, 2, 4096, 8192, (1024, 0), 128),
        (2, 64, 64, 4096, None, 128),
    ],
)
def test_tiles_over_fp8_are_tall_unless_edges_and_waves_waste_more(group, batch, tokens, keys, window, rows):
    program = launched_over_fp8((batch, tokens, 16, 128), keys, 16, 16 // group, window=window)
    assert program.constants["tile_queries"] == rows


@pytest.mark.parametrize(("batch", "rows"), [(2, 128), (6, 192)])
def test_a_window_over_small_heads_of_fp8_gets_tall_tiles_only_in_many_waves(batch, rows):
    assert launched_over_fp8((batch, 4096, 16, 112), 8192, 1, 8, window=(1024, 0)).constants["tile_queries"] == rows


@pytest.mark.parametrize(("tokens", "keys", "step"), [(4096, 8192, 96), (1024, 1024, 64)])
def test_a_shared_ring_takes_long_steps_only_over_many_keys(tokens, keys, step):
    assert launched_over_fp8((2, tokens, 32, 80), keys, 16, 8).constants["tile_keys"] == step


@pytest.mark.parametrize(
    ("heads", "tokens", "keys", "blocks"),
    [(8, 4096, 16384, 2), (8, 1024, 1024, 1), (16, 4096, 8192, 2), (16, 1024, 1024, 1), (32, 1024, 1024, 2)],
)
def test_blocks_pair_over_wide_fp8_rows_unless_longer_tiles_waste_more(heads, tokens, keys, blocks):
    assert launched_over_fp8((16, tokens, heads, 256), keys, 1, 8).cluster_blocks == blocks


def test_an_invariant_odd_group_keeps_single_blocks():
    assert launched_over_fp8((16, 64, 8, 256), 16384, 1, 8, batch_invariant=True).cluster_blocks == 1


@pytest.mark.parametrize(
    ("batch", "length", "options", "sums_dq"),
    [
        (16, 1024, {"causal": True}, False),
        (16, 8192, {"window": (255, 0)}, False),
        (16, 8192, {"causal": True}, True),
        (1, 512, {"causal": True}, True),
        (16, 1024, {"causal": True, "softcap": 30.0}, True),
    ],
)
def test_many_queries_that_see_few_keys_get_a_launch_for_dq(batch, length, options, sums_dq):
    shapes = [(batch, length, 8, 64)] * 5 + [(batch, 8, length)]
    assert ("convert_dq" in launched_by(cuflash.attention_backward, shapes, **options)) == sums_dq


@pytest.mark.parametrize(("group", "causal", "shares"), [(4, True, False), (7, True, True), (7, False, False)])
def test_large_groups_of_causal_heads_are_shared_out_on_a_full_card(group, causal, shares):
    q, k = (16, 3000, 4 * group, 128), (16, 3000, 4, 128)
    shapes = [q, q, k, k, q, (16, 4 * group, 3000)]
    assert ("add_shares" in launched_by(cuflash.attention_backward, shapes, causal=causal)) == shares


@pytest.mark.parametrize(
    ("kv_heads", "size", "together"), [(8, 128, 1), (8, 64, 2), (8, 80, 4), (6, 80, 2), (3, 64, 1), (8, 46, 1)]
)
def test_neighbouring_heads_are_decoded_together_until_they_fill_runs_of_memory(kv_heads, size, together):
    programs = {one.name: one for one in offline.programs(offline.decode_problem(size, kv_heads=kv_heads))}
    assert programs["decode"].constants["unit_heads"] == together


def test_a_cache_of_one_slot_and_an_invariant_batch_keep_the_usual_tiling():
    def together(slots):
        q, cache = np.zeros((2, 8, 1, 64), "e"), np.zeros((2, 8, slots, 64), "e")
        framework = DryRun()
        cuflash.decode(*framework.own([q, cache, cache]), layout="bhsd")
        return {one.constants["unit_heads"] for one in framework.card.programs.values() if one.name == "decode"}

    assert together(1) == together(2) == {1}
    invariant = offline.programs(offline.decode_problem(64, batch_invariant=True))
    assert {program.constants["unit_heads"] for program in invariant} == {1}


@pytest.mark.parametrize(
    ("pages", "padding", "kernel"),
    [(2**28, 0, "forward_hopper"), (2**20, 8, "forward_hopper"), (2**28, 8, "forward_portable")],
)
def test_rows_that_32_bit_offsets_cannot_reach_go_to_the_portable_kernel(pages, padding, kernel):
    """Padding between the pages leaves the offsets no larger unit than 16 bytes."""
    problem = offline.decode_problem(64, tokens=300, page_size=3, kv_heads=1)
    cache = problem.arrays["k"]._replace(shape=(pages, 3, 1, 64), strides=(3 * 64 + padding, 64, 64, 1))
    (program,) = offline.programs(dataclasses.replace(problem, arrays={**problem.arrays, "k": cache, "v": cache}))
    assert program.name == kernel


@pytest.mark.parametrize(("stride", "kernel"), [(2**30, "forward_hopper"), (-(2**31), "forward_portable")])
def test_a_table_that_32_bit_offsets_cannot_reach_goes_to_the_portable_kernel(stride, kernel):
    problem = offline.decode_problem(64, tokens=300, page_size=3, kv_heads=1)
    table = problem.arrays["block_table"]._replace(shape=(2, 2), strides=(1, stride))
    (program,) = offline.programs(dataclasses.replace(problem, arrays={**problem.arrays, "block_table": table}))
    assert program.name == kernel


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 16, 1000, 65537, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_up_to_31_bits(divisor):
    by, top = params.Divisor.of(divisor), (2**31 - 1) // divisor * divisor
    for value in (0, divisor - 1, divisor, top - 1, top, 2**31 - 1):
        assert value * by.multiplier >> by.shift == value // divisor
