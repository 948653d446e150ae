"""NVRTC builds the kernels for every card with no GPU. A spill, local memory or a remark from ptxas is a failure."""

import dataclasses
import functools
import itertools

import offline
import pytest
from offline import problem

from cuflash._gpu import hopper_tiling
from cuflash._gpu.features import Features

pytest.importorskip("cupy")

OPTIONS = {
    "packed": {"given": ("cu_seqlens_q", "cu_seqlens_k")},
    "window": {"window": (100, 0)},
    "key_range": {"given": ("range_start", "range_stop")},
    "mask": {"given": ("mask",)},
    "bias": {"given": ("bias", "dbias")},
    "alibi_and_sinks": {"given": ("alibi_slopes", "sinks", "dsinks")},
    "softcap": {"softcap": 30.0},
    "dropout": {"given": ("seed",), "dropout": 0.1},
    "deterministic": {"deterministic": True},
}

passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


@functools.cache
def complaints_about(source, architecture):
    return offline.complaints(offline.compiler.build(source, offline.compiler.target(architecture)).report)


def assert_clean(problem, architecture=90):
    programs = offline.programs(problem, architecture)
    assert programs
    found = {(program.name, line) for program in programs for line in complaints_about(program.source(), architecture)}
    assert not found


@passes
@pytest.mark.parametrize("sizes", [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
def test_hopper_head_sizes(sizes, backward):
    assert_clean(problem(*sizes, backward=backward, backend="hopper"))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_hopper_tiles_of_several_heads(size):
    plain = problem(size, backend="hopper", window=(None, 0))
    one_head = plain.arrays["k"]._replace(shape=(2, 300, 1, size))
    assert_clean(dataclasses.replace(plain, arrays={**plain.arrays, "k": one_head, "v": one_head}))


@passes
@pytest.mark.parametrize("option", OPTIONS)
def test_hopper_options(option, backward):
    assert_clean(problem(128, backward=backward, backend="hopper", **OPTIONS[option]))


@passes
def test_hopper_with_every_option(backward):
    given = ("range_start", "mask", "bias", "alibi_slopes", "seed", "sinks", "dsinks")
    assert_clean(problem(64, None, "float16", backward, given, window=(9, 9), softcap=9.0, dropout=0.1))


@passes
@pytest.mark.parametrize("architecture", offline.SHARED_BYTES)
def test_portable_on_every_card(architecture, backward):
    assert_clean(problem(128, None, "float16", backward, backend="portable"), architecture)


@passes
@pytest.mark.parametrize(
    ("dtype", "size", "architecture"),
    [
        ("bfloat16", 64, 80),
        ("bfloat16", 256, 86),
        ("bfloat16", 64, 75),
        ("float32", 64, 90),
        ("float64", 64, 90),
        ("float16", 512, 90),
    ],
)
def test_portable_dtypes_and_head_sizes(dtype, size, architecture, backward):
    assert_clean(problem(size, None, dtype, backward, backend="portable"), architecture)


@pytest.mark.parametrize("architecture", offline.SHARED_BYTES)
def test_decode_on_every_card(architecture):
    assert_clean(offline.decode_problem(128, dtype="float16", page_size=16), architecture)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (90, {"head_size": 64, "group": 32, "page_size": None, "num_splits": 3}),
        (90, {"head_size": 80, "kv_heads": 4}),
        (90, {"head_size": 128, "given": ("k_scale", "cos")}),
        (80, {"head_size": 128, "given": ("k_scale",)}),
        (90, {"head_size": 46, "page_size": 3}),
        (86, {"head_size": 512, "tokens": 4, "given": ("draft_mask", "alibi_slopes", "range_start"), "softcap": 9.0}),
        (75, {"head_size": 256, "dtype": "float16"}),
        (90, {"head_size": 192, "dtype": "float32"}),
        (90, {"head_size": 64, "dtype": "float64"}),
        (90, {"head_size": 128, "tokens": 300, "given": ("cu_seqlens_q", "cos")}),
        (80, {"head_size": 128, "tokens": 300}),
    ],
    ids=str,
)
def test_decode_variants(architecture, options):
    assert_clean(offline.decode_problem(**options), architecture)


@pytest.mark.parametrize("architecture", [75, 90])
def test_append_and_merge(architecture):
    assert_clean(offline.append_problem(128, given=("cu_seqlens", "cos", "k_scale")), architecture)
    assert_clean(offline.append_problem(46, dtype="float32", page_size=None), architecture)
    assert_clean(offline.merge_problem(128), architecture)
    assert_clean(offline.merge_problem(5, ("float64", "float16")), architecture)


@pytest.mark.parametrize(
    ("page_size", "given"),
    [(1, ()), (16, ()), *((size, ("k_scale", *packed)) for size in (1, 16) for packed in ((), ("cu_seqlens_q",)))],
)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_long_queries_over_pages(head_size, page_size, given):
    assert_clean(offline.decode_problem(head_size, tokens=300, page_size=page_size, given=given))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_long_queries_over_fp8_pages_with_one_head_to_a_tile(head_size, page_size):
    assert_clean(offline.decode_problem(head_size, tokens=300, group=1, page_size=page_size, given=("k_scale",)))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("head_size", [80, 96, 160, 192])
def test_long_queries_over_fp8_rows_that_end_inside_a_slab(head_size, page_size):
    assert_clean(offline.decode_problem(head_size, tokens=300, page_size=page_size, given=("k_scale",)))


@pytest.mark.parametrize("given", [(), ("k_scale",)])
@pytest.mark.parametrize("head_size", [128, 256])
def test_long_queries_over_pages_whose_size_takes_a_division(head_size, given):
    assert_clean(offline.decode_problem(head_size, tokens=300, page_size=3, given=given))


def test_capped_and_packed_queries_over_fp8_rows_that_end_in_a_stub():
    assert_clean(offline.decode_problem(224, tokens=300, page_size=8, given=("k_scale", "cu_seqlens_q"), softcap=30.0))


@pytest.mark.parametrize(
    ("head_size", "page_size", "options"),
    [*itertools.product([128, 256], [1, 16], [{}]), (112, 1, {"group": 1, "window": (100, 0)})],
    ids=str,
)
def test_long_queries_over_fp8_pages_with_wide_numbers(head_size, page_size, options):
    problem = offline.decode_problem(head_size, tokens=300, page_size=page_size, given=("k_scale",), **options)
    table = problem.arrays["block_table"]._replace(dtype="int64")
    assert_clean(dataclasses.replace(problem, arrays={**problem.arrays, "block_table": table}))


@pytest.mark.parametrize(
    ("given", "options"),
    [((), {"softcap": 30.0, "window": (100, 0)}), (("draft_mask",), {}), (("draft_mask",), {"window": (100, 0)})],
    ids=["capped", "draft", "draft-window"],
)
@pytest.mark.parametrize("head_size", [128, 256])
def test_long_queries_over_fp8_pages_leave_their_options_enough_registers(head_size, given, options):
    assert_clean(offline.decode_problem(head_size, tokens=300, given=("k_scale", *given), **options))


@pytest.mark.parametrize("window", [(None, 0), (100, 0)])
@pytest.mark.parametrize(
    ("softcap", "group", "blocks"),
    [(None, 2, [2, 1]), (None, 1, [1, 2]), (30.0, 1, [1, 2]), (30.0, 2, [2, 1]), (30.0, 4, [2])],
)
def test_long_queries_over_the_widest_single_rows_of_fp8(window, softcap, group, blocks):
    options = {"softcap": softcap, "window": window, "group": group}
    call = offline.decode_problem(256, tokens=300, page_size=1, given=("k_scale",), **options)
    assert [program.cluster_blocks for program in offline.programs(call)] == blocks
    assert_clean(call)


@pytest.mark.parametrize("given", [(), ("alibi_slopes",), ("range_start", "range_stop")], ids=str)
def test_pairs_of_blocks_leave_packing_and_a_window_enough_registers(given):
    given = ("k_scale", "cu_seqlens_q", *given)
    assert_clean(offline.decode_problem(256, tokens=300, page_size=1, given=given, window=(100, 0)))


@pytest.mark.parametrize(
    ("given", "softcap"),
    [(("alibi_slopes",), None), (("alibi_slopes",), 30.0), (("range_start",), None), (("range_start",), 30.0)],
    ids=["alibi", "capped-alibi", "range", "capped-range"],
)
@pytest.mark.parametrize("head_size", [64, 128, 192, 256])
def test_channels_of_q_leave_options_over_single_rows_of_fp8_enough_registers(head_size, given, softcap):
    options = {"given": ("k_scale", "cu_seqlens_q", *given), "softcap": softcap, "window": (100, 0)}
    assert_clean(offline.decode_problem(head_size, tokens=300, group=1, page_size=1, **options))


def test_a_draft_beside_key_ranges_over_small_heads():
    assert_clean(offline.decode_problem(64, tokens=300, given=("k_scale", "draft_mask", "range_start")))


def test_a_pair_of_blocks_whose_rows_end_inside_a_slab():
    assert_clean(offline.decode_problem(240, tokens=300, page_size=1, given=("k_scale",)))


@pytest.mark.parametrize("window", [(None, 0), (100, 0)])
@pytest.mark.parametrize("head_size", [112, 208, 224, 240])
def test_single_rows_of_fp8_that_end_inside_a_slab(head_size, window):
    assert_clean(offline.decode_problem(head_size, tokens=300, group=2, page_size=1, given=("k_scale",), window=window))


def test_a_spill_and_a_serialised_product_are_noticed(monkeypatch):
    (tiling,) = hopper_tiling.backward(128, 128, Features(), may_add_dq=True)
    starved = tiling._replace(loader_registers=152, consumer_registers=176)
    monkeypatch.setattr(hopper_tiling, "backward", lambda *_, **__: [starved])
    program, _, _ = offline.programs(problem(128, backward=True))
    found = " ".join(complaints_about(program.source(), 90))
    assert "spill" in found
    assert "serialized" in found


def test_every_hopper_tiling_has_its_stages():
    busy = Features(has_range=True, has_mask=True, has_bias=True, bias_element="float64", has_dropout=True)
    sizes = range(16, 257, 16)
    for head_size, value_size, features, may_add_dq in itertools.product(sizes, sizes, [Features(), busy], [0, 1]):
        launches = hopper_tiling.backward(head_size, value_size, features, may_add_dq)
        for tiling in (*hopper_tiling.forward(head_size, value_size, features), *launches):
            assert tiling.outbox_columns in (0, 64, 128), (head_size, value_size, tiling)


def test_a_ring_of_rows_that_keys_and_values_share_has_four_stages_or_three_long_ones():
    sizes = range(16, 257, 16)
    for head_size, value_size, is_quantized in itertools.product(sizes, sizes, [False, True]):
        for tiling in hopper_tiling.forward(head_size, value_size, Features(is_quantized=is_quantized), page_size=1):
            assert tiling.outbox_columns in (0, 64, 128), (head_size, value_size, tiling)
            assert tiling.loaders == 2 or (tiling.stages, tiling.tile_keys) in [(4, 64), (3, 96)], (head_size, tiling)
            assert not (tiling.shares_ring and tiling.borrows_outboxes) or tiling.query_stages == 1, tiling


def test_the_landed_steps_of_fp8_divide_its_ring():
    sizes = range(16, 257, 16)
    for head_size, value_size, page_size, has_softcap in itertools.product(sizes, sizes, [0, 1, 8, 16], [False, True]):
        features = Features(is_quantized=True, has_softcap=has_softcap)
        for tiling in hopper_tiling.forward(head_size, value_size, features, page_size):
            assert tiling.stages % tiling.landed_steps == 0, (head_size, value_size, tiling)
