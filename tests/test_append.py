"""`append` writes its rows, and nothing else; with `decode`, it serves a pool of pages that are freed and reused."""

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st
from support.accuracy import Truth
from support.cache_cases import CacheCase, empty_caches
from support.cache_truth import FP8, check_append
from support.variants import FP8_CACHE, MIXED, ODD_CACHE, dtype_named


@pytest.mark.parametrize("variant", [ODD_CACHE, MIXED])
def test_long_prompts_from_one_start(backend, variant):
    *arrays, _, options = CacheCase(variant, (300, 300), (303, 303), kv_heads=1, page_size=7).append()
    check_append(backend, *arrays, 3, **options)


@pytest.mark.parametrize("variant", [FP8_CACHE])
def test_fp8_rounds_to_nearest_even_saturates_and_keeps_nan(backend, variant):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype_named(variant.dtype)).reshape(1, -1, 1, 128)
    k_cache, v_cache = np.zeros((2, *every.shape), np.uint8)
    backend.append(k_cache, v_cache, every, every, 0, block_table=np.array([[0]]), k_scale=4.0)
    for cache, scale in ((k_cache, 4), (v_cache, 1)):
        with np.errstate(invalid="ignore"):
            expected = (every.astype(np.float64) / scale).clip(-448, 448).astype(FP8)
        np.testing.assert_array_equal(cache.view(FP8).astype(np.float32), expected.astype(np.float32))


class Server(stateful.RuleBasedStateMachine):
    """Sequences come, grow, take back tokens and go. Each keeps its whole history beside the cache."""

    SEQUENCES, CAPACITY, KV_HEADS, GROUP = 3, 400, 2, 4

    def __init__(self, backend, variant):
        super().__init__()
        self.backend, self.variant, self.steps = backend, variant, 0

    @stateful.initialize(
        page_size=st.sampled_from([16, 1, 5, 64]),
        layout=st.sampled_from(["bshd", "bhsd"]),
        storage=st.sampled_from(["interleaved", "compact"]),
    )
    def start(self, page_size, layout, storage):
        pages, dtype = -(-self.CAPACITY // page_size), dtype_named(self.variant.dtype)
        self.page_size, self.layout = page_size, layout
        self.caches = empty_caches((2 * pages, page_size), self.KV_HEADS, self.variant, dtype, layout, storage)
        self.free = np.random.default_rng(0).permutation(2 * pages).tolist()
        self.table = np.full((self.SEQUENCES, pages), -1, np.int32)
        self.histories = [self.tokens(0)[1:3] for _ in range(self.SEQUENCES)]
        self.step([70, 1, 19])

    def tokens(self, count):
        heads = (self.KV_HEADS * self.GROUP, self.KV_HEADS)
        return self.variant.inputs(count, count, batch=(), heads=heads, seed=self.steps)

    def lengths(self):
        return np.array([len(k) for k, _ in self.histories], np.int32)

    @stateful.rule(counts=st.lists(st.sampled_from([1, 1, 0, 2, 16, 67]), min_size=SEQUENCES, max_size=SEQUENCES))
    def step(self, counts):
        self.steps += 1
        start = self.lengths()
        counts = [self.reserve(sequence, start[sequence], count) for sequence, count in enumerate(counts)]
        offsets = np.cumsum([0, *counts], dtype=np.int32)
        q, k, v, _ = self.tokens(offsets[-1])
        options = {"block_table": self.table, "layout": self.layout}
        self.backend.append(*self.caches, k, v, start, cu_seqlens=offsets, **options)
        out, lse = self.backend.decode(
            q, *self.caches, start + counts, cu_seqlens_q=offsets, return_lse=True, **options
        )
        for history, rows in zip(self.histories, map(slice, offsets[:-1], offsets[1:]), strict=True):
            history[:] = (np.concatenate([old, new[rows]]) for old, new in zip(history, (k, v), strict=True))
            truth = Truth(q[None, rows], *(x[None] for x in history), causal=True)
            truth.check({"out": out[None, rows], "lse": lse[None, :, rows]})

    @stateful.rule(
        sequence=st.integers(0, SEQUENCES - 1), dropped=st.sampled_from([CAPACITY, 1, 20]), poison=st.booleans()
    )
    def shorten_and_go_on(self, sequence, dropped, poison):
        length = max(self.lengths()[sequence] - dropped, 0)
        self.histories[sequence] = [x[:length] for x in self.histories[sequence]]
        entries = self.table[sequence, -(-length // self.page_size) :]
        pages = entries[entries >= 0].tolist()
        self.free += pages
        entries[:] = -1
        for cache in self.caches * poison:
            cache[pages] = np.nan
        self.step([1] * self.SEQUENCES)

    def reserve(self, sequence, length, count):
        """Takes the pages that were freed last, and says how many of the tokens have room."""
        held = (self.table[sequence] >= 0).sum()
        count = min(count, self.CAPACITY - length, (held + len(self.free)) * self.page_size - length)
        for entry in range(held, -(-(length + count) // self.page_size)):
            self.table[sequence, entry] = self.free.pop()
        return count


@pytest.mark.parametrize("variant", [MIXED])
def test_a_server_matches_attention_over_the_whole_history(backend, variant):
    examples = max(round(hypothesis.settings().max_examples * backend.example_share * 0.2), 2)
    settings = hypothesis.settings(max_examples=examples, stateful_step_count=10)
    stateful.run_state_machine_as_test(lambda: Server(backend, variant), settings=settings)
