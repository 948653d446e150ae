"""What the CPU backend promises besides right results."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from support.accuracy import check
from support.backends import CPU, unchecked
from support.strategies import for_all
from support.variants import ALL_DENSE, ALL_PACKED, variant

from cuflash._cpu import blocks, tiles

SMALL = variant("float32", 8)


def peak_bytes(length):
    arrays = SMALL.inputs(length, length)
    bias = np.zeros((1, length), np.float32)
    tracemalloc.start()
    try:
        CPU.results(*arrays, causal=True, bias=bias, alibi_slopes=[0.001])
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear():
    assert peak_bytes(8192) < 2 * peak_bytes(2048) < 8192**2 / 2


@pytest.mark.parametrize("spelling", ["window", "key_range", "mask", "packed"])
def test_tiles_with_nothing_visible_are_skipped(spelling):
    length, size = 4096, 256
    start = np.arange(length) // size * size
    options = {
        "window": {"window": (size // 2, 0)},
        "key_range": {"key_range": (start[None], start[None] + size)},
        "mask": {"mask": start[:, None] == start},
        "packed": {"cu_seqlens_q": np.arange(0, length + 1, size)},
    }[spelling]
    arrays = SMALL.inputs(length, length, batch=() if spelling == "packed" else (1,))
    with mock.patch.object(tiles, "Tile", wraps=tiles.Tile) as made:
        CPU.results(*arrays, **options)
    assert 2 * length * size <= sum(call.args[1].size for call in made.call_args_list) <= 4 * length * size


@pytest.mark.parametrize("variant", [ALL_DENSE, ALL_PACKED])
def test_the_tiling_does_not_matter(variant, monkeypatch):
    monkeypatch.setattr(tiles, "KEY_TILE", 45)
    monkeypatch.setattr(blocks, "QUERY_TILE", 77)

    @for_all(CPU, variant, share=0.5)
    def _(case):
        *arrays, options = case.build()
        check(unchecked(CPU), *arrays, normal=case.normal, **options)


@pytest.mark.filterwarnings("error")
def test_infinities_raise_no_warning_whatever_numpy_is_told():
    q, k, v, dout = SMALL.inputs(9, 4)
    q[0, -1], q[0, -2] = np.inf, 1e4
    with np.errstate(all="raise"):
        out = CPU.results(q, k, v, dout, causal=True)["out"]
    assert np.isfinite(out[0, :-1]).all()
