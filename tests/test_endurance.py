"""Many calls leak nothing and repeat their bits, and a call that runs out of memory spoils no later one."""

import gc
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
from support import accuracy, backends
from support.accuracy import Truth
from support.cache_cases import CacheCase
from support.cases import Case
from support.dry_run import DryRun
from support.frameworks import assert_accurate, convert, inputs
from support.variants import ALL_DENSE, ALL_PACKED, CAUSAL, FULL, MIXED, PAGED, SINGLE

import cuflash
from cuflash import _gpu

FAMILIES = [one.family for one in backends.available() if isinstance(one, backends.CuPyBackend)]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 if sys.platform == "linux" else 0


def call_with_changing_shapes(convert, rounds):
    """A hundred calls a round: twenty of each function, on two shapes that no round has had before."""
    tokens, lse = convert(np.zeros((1, 200, 1, 64), np.float16)), convert(np.zeros((1, 1, 200), np.float32))
    caches = [convert(np.zeros((1, 200, 1, 64), np.float16)) for _ in range(2)]
    for number in rounds:
        shapes = [(1 + number % 16, 40 + number // 16), (40 + number // 16, 1 + number % 16)]
        for q_length, kv_length in shapes * 10:
            q, k, rows = tokens[:, :q_length], tokens[:, :kv_length], lse[..., :q_length]
            few, cached = tokens[:, : min(q_length, kv_length)], [x[:, : q_length + kv_length] for x in caches]
            cuflash.attention(q, k, k, causal=True)
            cuflash.attention_backward(q, q, k, k, q, rows, causal=True)
            cuflash.append(*cached, few, few, 0)
            cuflash.decode(few, *cached)
            cuflash.merge([q, q], [rows, rows])


def assert_no_growth(convert, on_the_device):
    """The first fifth of 100,000 calls fills every cache."""

    def held():
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes(), on_the_device()

    call_with_changing_shapes(convert, range(200))
    blocks, resident, device = held()
    call_with_changing_shapes(convert, range(200, 1000))
    after = held()
    # The 6,000 or more plans in between have dozens of objects and kilobytes of parameters each.
    assert after[0] - blocks < 6000, "Python objects pile up"
    assert after[1] - resident < 8 << 20, "the process grows"
    assert after[2] == device


def test_changing_shapes_leak_nothing_on_the_host():
    framework = DryRun()
    assert_no_growth(framework.own, lambda: len(framework.card.programs))


@pytest.mark.gpu
def test_changing_shapes_leak_nothing_on_the_gpu():
    import cupy

    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        assert_no_growth(backends.to_cupy, lambda: (pool.used_bytes(), len(_gpu.device(0)._kernels)))
    assert pool.total_bytes() < 16 << 20


def test_every_memo_that_takes_arguments_is_bounded():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("cuflash.")]
    memos = {value for module in modules for value in vars(module).values() if hasattr(type(value), "cache_info")}
    unbounded = {memo for memo in memos if memo.cache_info().maxsize is None and inspect.signature(memo).parameters}
    assert len(memos) > 5
    assert unbounded == {_gpu.device}, "only the cards themselves are kept for good"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cupy", "torch-gpu"])
def test_a_result_too_large_for_the_card_spoils_no_later_call(kind):
    arrays = [convert(kind, x) for x in inputs()]
    library = sys.modules[kind.partition("-")[0]]
    vast = library.broadcast_to(arrays[0][:1, :1, :1], (2**14, 2**14, 16, 64))
    with pytest.raises(MemoryError if kind == "cupy" else library.OutOfMemoryError):
        cuflash.attention(vast, vast, vast, causal=True)
    found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True)
    assert_accurate(found, *arrays, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("failing", range(6), ids=["out", "lse", "dq", "dk", "dv", "workspace"])
def test_any_allocation_may_fail(failing):
    import cupy

    arrays, pool, asked = [convert("cupy", x) for x in inputs()], cupy.cuda.MemoryPool(), []

    def allocate(size):
        asked.append(size)
        return pool.malloc(2**50 if len(asked) == failing + 1 else size)

    with cupy.cuda.using_allocator(allocate):
        with pytest.raises(MemoryError):
            accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True)
        found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True)
    assert_accurate(found, *arrays, causal=True)


def assert_repeats_on_a_busy_card(call):
    """`call` gives CuPy arrays by name. Another stream takes multiprocessors away, in bursts of changing length."""
    import cupy

    note_difference = cupy.ElementwiseKernel("uint8 a, uint8 b", "uint8 seen", "seen |= a ^ b", "note_difference")
    noise, side = backends.to_cupy(CAUSAL.inputs(4096, 1, heads=(4, 1))[0]), cupy.cuda.Stream(non_blocking=True)

    def as_bytes():
        return {name: x.ravel().view(np.uint8) for name, x in call().items()}

    first = as_bytes()
    seen = {name: cupy.zeros_like(x) for name, x in first.items()}
    cupy.cuda.runtime.deviceSynchronize()
    for repeat in range(1000):
        with side:
            busy = noise[:, : 512 * (1 + repeat % 8)]
            cuflash.attention(busy, busy, busy, causal=True)
        for name, x in as_bytes().items():
            note_difference(x, first[name], seen[name])
    side.synchronize()
    assert all(x.get().any() for x in first.values())
    assert not [name for name, x in seen.items() if x.get().any()], "these differed in some repeat"


def on_gpu(*arrays_and_options):
    *arrays, options = arrays_and_options
    return backends.to_cupy(tuple(arrays)), {name: backends.to_cupy(value) for name, value in options.items()}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "variant"),
    [(family, one) for family in FAMILIES for one in (FULL, ALL_DENSE, ALL_PACKED)] + [("portable", SINGLE)],
)
def test_attention_repeats_its_bits_a_thousand_times(family, variant):
    """With `deterministic`, the gradients too: each is a sum across blocks here."""
    q, k, v, dout, _, options = Case(variant, 300, 400, group=3, sinks=True, seed=3).build()
    if "window" in variant:
        options["window"] = (400, 400)
    if "bias" in variant:
        options["bias"] = np.random.default_rng(0).standard_normal((1, 1, 300, 400)).astype(variant.bias_dtype)
    given = (q, k, v, dout) if "deterministic" in variant else (q, k, v)
    arrays, moved = on_gpu(*given, options | {"backend": family})

    def call():
        return accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, **moved)

    assert_repeats_on_a_busy_card(call)
    Truth(*given, **options).check({name: backends.to_numpy(x) for name, x in call().items()})


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [PAGED, MIXED])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_decode_and_merge_repeat_their_bits_a_thousand_times(variant, batch_invariant):
    arrays, options = on_gpu(*CacheCase(variant, (1, 70 if "packed" in variant else 1, 1), (9000, 300, 5)).decode())

    def call():
        out, lse = cuflash.decode(*arrays, batch_invariant=batch_invariant, return_lse=True, **options)
        return {"out": out, "lse": lse, "merged": cuflash.merge([out, out], [lse, lse])[0]}

    assert_repeats_on_a_busy_card(call)
