"""That `decode` reads and copies no more of a cache than it must, which its results cannot show."""

import dataclasses

import emulator
import numpy as np
import offline
import pytest
from support.cache_truth import FP8
from support.dry_run import IdleDevice
from support.variants import FP8_CACHE, PAGED

from cuflash import _gpu


@pytest.mark.skipif(not emulator.available(), reason="needs the emulator")
@pytest.mark.parametrize("family", ["hopper", "portable"])
@pytest.mark.parametrize("variant", [PAGED, FP8_CACHE])
@pytest.mark.parametrize(("count", "page_size"), [(1, 1), (3, 16), (70, 1), (70, 16)])
def test_pages_outside_the_window_are_not_read(family, variant, count, page_size, monkeypatch):
    """They end the pool, where the emulator refuses any access. A window of one more key is refused."""
    length, unseen_keys = 400, 208
    q, k, v, _ = variant.inputs(count, length, batch=(1,), heads=(2, 1))
    caches = [rows.reshape(-1, page_size, 1, rows.shape[-1]) for rows in (k, v)]
    options = {"block_table": np.arange(length // page_size, dtype=np.int32)[None, ::-1].copy(), "backend": family}
    if "fp8" in variant:
        caches, options = [cache.astype(FP8).view(np.uint8) for cache in caches], options | {"k_scale": 1, "v_scale": 1}

    def upload(array, **flags):
        copy = emulator.upload(array, **flags)
        if array.shape == caches[0].shape:
            emulator.withhold(copy, unseen_keys // page_size)
        return copy

    left = length - count - unseen_keys
    expected = emulator.decode(q, *caches, window=(left, 0), **options)
    monkeypatch.setattr(emulator.calls, "upload", upload)
    np.testing.assert_array_equal(emulator.decode(q, *caches, window=(left, 0), **options), expected)
    with pytest.raises(emulator.EmulatorError):
        emulator.decode(q, *caches, window=(left + 1, 0), **options)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("given", [(), ("k_scale",)], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize(
    ("strides", "aligned"),
    [
        ((4096, 256, 128, 1), True),
        ((8192, 128, 2048, 1), True),
        ((4112, 257, 128, 1), False),
        ((8192, 512, 256, 2), True),
    ],
    ids=["compact", "interleaved", "misaligned", "gaps"],
)
def test_the_workspace_does_not_grow_with_the_pool(architecture, tokens, given, strides, aligned):
    def workspace_bytes(pages):
        problem = offline.decode_problem(128, tokens=tokens, given=given)
        cache = problem.arrays["k"]._replace(shape=(pages, 16, 2, 128), strides=strides, aligned=aligned)
        problem = dataclasses.replace(problem, arrays={**problem.arrays, "k": cache, "v": cache})
        return _gpu.plan(problem, IdleDevice(architecture)).workspace_bytes

    assert workspace_bytes(2**20) == workspace_bytes(64)
