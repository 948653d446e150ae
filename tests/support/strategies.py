"""Hypothesis strategies for every function, and `for_all`, which runs a check on what they draw.

An example costs the host a float64 reference, and a compilation if it needs a new kernel. So most examples are small,
and the choices that select a kernel are drawn from a few combinations for each variant.
"""

import collections
import functools
import math
import zlib

import hypothesis
import numpy as np
from hypothesis import strategies as st

from support.cache_cases import CacheCase
from support.cases import Case
from support.merge_cases import MergeCase
from support.storage import STORAGES
from support.variants import VARIED

examples_run = collections.Counter()  # by backend

# Every tile size in use, and one more or less.
_EDGES = [size + step for size in (16, 32, 64, 128, 128, 192, 256, 384, 512) for step in (-1, 0, 1)]
_LENGTHS = [*range(1, 140), *range(1, 300), *range(300, 640, 4), *_EDGES * 8, *[0, 1, 1, 2, 3, 4, 8] * 12]
_BUDGETS = [3e4] * 24 + [8e4] * 7 + [8e5]  # see `_cost`
_STORAGES = ("compact",) * 4 + STORAGES


def for_all(backend, variant, strategy=None, share=1.0):
    """Run the decorated function at once on drawn cases: `share` of as many as the profile gives this backend."""

    def run(check):
        def counted(case):
            examples_run[backend.name] += 1
            hypothesis.note(repr(case))
            check(case)

        examples = max(round(hypothesis.settings().max_examples * backend.example_share * share), 2)
        given = hypothesis.given((strategy or cases)(backend, variant))(counted)
        # Left to itself, a derandomised test would draw the same shapes for every variant.
        hypothesis.seed(_hash(check.__qualname__, backend, variant))(
            hypothesis.settings(max_examples=examples)(given)
        )()

    return run


def _hash(*values):
    return zlib.crc32(" ".join(map(str, values)).encode())


def _seeded(outline):
    """Hypothesis favours small numbers and near repeats, so it only seeds the choices that `outline` makes."""

    def strategy(*arguments):
        return st.integers(0, 2**64).map(lambda seed: outline(_chooser(seed, _hash(*arguments)), *arguments))

    return functools.wraps(outline)(strategy)


def _chooser(*seeds):
    rng = np.random.default_rng(seeds)
    return lambda choices: choices[rng.integers(len(choices))]


@_seeded
def cases(one_of, backend, variant):
    """For `attention` and its backward pass. The longer the sequences, the fewer of them, and of heads."""
    budget, batches = one_of(_BUDGETS), [(2,), (1,), (3,), (5,)] * 8 + [()] * 4 + [(0,)] * ("packed" not in variant)
    if variant in VARIED or "packed" in variant:
        batches += [(2, 2), (1, 3), (2, 1, 2)] * 4
    batch, kv_heads, group = one_of(batches), one_of([1, 2, 3]), one_of([1, 1, 2, 3, 4, 6, 7, 13, 16])
    q_length, kv_length = one_of(_LENGTHS), one_of(_LENGTHS)
    lengths = [q_length, one_of([kv_length, kv_length, q_length])]
    if batch == ():
        kv_heads = group = 1
    while _cost(variant, *lengths, batch, kv_heads, group) > budget:
        what = one_of(["group", "group", "heads", "batch", "length"])
        if what == "group":
            group = -(-group // 2)
        elif what == "heads":
            kv_heads = -(-kv_heads // 2)
        elif what == "batch":
            batch = tuple(-(-size // 2) if one_of([False, True]) else size for size in batch)
        elif lengths[0] == lengths[1] and one_of([False, True]):
            lengths = [min(lengths[0], one_of(_LENGTHS) or 1)] * 2
        else:
            side = one_of([0, 1])
            lengths[side] = min(lengths[side], one_of(_LENGTHS) or 1)

    # Only the portable kernels are compiled anew for a head size that is no multiple of 16.
    may_lack_channels = variant in VARIED or backend.family != "portable"
    extreme = "large" if "bias" in variant or "alibi" in variant else "huge"  # whose rounding would swallow them
    return Case(
        variant,
        *lengths,
        batch,
        kv_heads,
        group,
        missing_channels=one_of([0, 0, 0, 8, 3]) * may_lack_channels,
        layout=one_of(["bshd", "bhsd"]),
        storages=tuple(one_of((*_STORAGES, "repeated")) for _ in range(4)),
        values=one_of(["normal"] * 7 + ["large", "large", "offset", "outliers", "negative", "rising", extreme]),
        scale=one_of([None, None, None, 0.4, 1.2, 0.0 if "reversed" in variant else 1.0]),
        sparse=one_of([False, False, False, True]),
        q_offset=one_of([False, True]),
        sinks=one_of([False, True]),
        dlse=one_of([False, False, True, True, "alone"]),
        placement=one_of(["device", "device", "host", "host", "wild"]),
        seed=one_of(range(2**32)),
    )


def _cost(variant, q_length, kv_length, batch, kv_heads, group):
    """The reference's work, in scores. It takes all packed queries against all packed keys."""
    sequences, channels = math.prod(batch), variant.head_size + variant.value_size
    scores = q_length * kv_length * (sequences if "packed" in variant else 1)
    return sequences * kv_heads * group * (scores * (1 + channels / 512) + (q_length + kv_length) * channels / 3)


@_seeded
def cache_cases(one_of, backend, variant):
    """For `decode` and `append`."""
    kernels = max(3, hypothesis.settings().max_examples // 30)
    (fewest, most), page_sizes, placing, splits, table_dtype = _kernel_choices(variant, one_of(range(kernels)))
    heads, layouts, storages = placing
    count = group = 0
    while not fewest <= count * group <= most:
        count, group = one_of([1, 1, 1, 2, 3, 5, 8, 17, 33, 130]), one_of([1, 1, 4, 4, 6, 7, 8, 13, 16, 32])
    counts = [count] * one_of([1, 2, 3, 5] if most <= 32 else [1, 2])
    if "packed" in variant:
        counts[1:] = [one_of([0, 1, 1, count, count]) for _ in counts[1:]]
    longest, kv_heads = one_of([70, 140, 140, 300, 700]), one_of(heads)
    budget = 3 * one_of(_BUDGETS)
    if _cost(variant, count, longest // 2, (len(counts),), kv_heads, group) > budget:
        counts, kv_heads = counts[:2], heads[0]
    while longest > 70 and _cost(variant, count, longest // 2, (len(counts),), kv_heads, group) > budget:
        longest //= 2
    earlier = [-1, 0, 1, 15, *(edge for edge in _EDGES if edge < longest)]
    return CacheCase(
        variant,
        tuple(counts),
        tuple(max(count + one_of(one_of([earlier, range(longest)])), 0) for count in counts),
        kv_heads=kv_heads,
        group=group,
        page_size=one_of(page_sizes),
        layout=one_of(layouts),
        storage=one_of(storages),
        token_storage=one_of(_STORAGES),
        values=one_of(["normal"] * 4 + ["large", "offset", "negative"]),
        on_host=table_dtype == "int64" and one_of([False, True]),
        table_dtype=table_dtype,
        stray_pages=one_of([False, False, False, True]),
        num_splits=one_of(splits),
        seed=one_of(range(2**32)),
    )


# KV heads, layouts and storages. The last two have heads that are decoded together if they are narrow.
_CACHE_PLACINGS = [
    ([1, 3], ["bshd", "bhsd"], ["compact", "interleaved", "side by side"]),
    ([1, 2, 3], ["bshd", "bhsd"], ["side by side"]),
    ([1, 2, 3], ["bhsd"], ["compact", "interleaved"]),
    *[([1, 2, 3], ["bshd", "bhsd"], ["shifted", "padded", "flipped"])] * 2,
    ([2, 2, 6], ["bshd"], ["compact", "interleaved"]),
    ([4], ["bshd"], ["compact", "interleaved"]),
]


@functools.cache
def _kernel_choices(variant, number):
    """Ranges of rows, page sizes, placings and splits within which the decoding kernel stays the same."""
    one_of = _chooser(_hash(variant), number)
    return (
        [(1, 16), (33, 150), (17, 32), (1, 16)][number % 4],
        one_of([[1, 3, 7], [2, 6], [4, 12], [8, 24], [16, 48], [16, 48], [64, 256], [64, 256]]),
        one_of(_CACHE_PLACINGS),
        one_of([[None], [None], [1, 2, 5, 1000]]),
        one_of(["int32", "int64"]),
    )


@_seeded
def merge_cases(one_of, backend, dtypes):
    """The parts take their dtypes from `dtypes`."""
    parts = one_of([1, 2, 2, 2, 3, 5, 9, 20])
    outer = one_of([(), (1,), (2,), (3,), (2, 2), (0,), None, None])
    return MergeCase(
        tuple(one_of(dtypes) for _ in range(parts)),
        batch=outer or (),
        length=one_of([0, 1, 1, 2, 7, 16, 33, 70]),
        heads=None if outer == () else one_of([1, 2, 3]),
        head_size=one_of([1, 8, 46, 64, 64, 72, 128, 512] if parts < 9 else [8, 46, 64]),
        layout=one_of(["bshd", "bhsd"]),
        storages=one_of([("compact",), _STORAGES]),
        level=one_of([0, 0, 0, -120, 1e4 - 30, 30 - 1e4]),
        empty_share=one_of([0, 0.2, 0.2, 0.9, 1]),
        seed=one_of(range(2**32)),
    )
