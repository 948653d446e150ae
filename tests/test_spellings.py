"""Different options that say the same. Each spelling is held to the exact results of the other."""

import itertools

import numpy as np
import pytest
from support.accuracy import Truth
from support.variants import CAUSAL, MASKED, PACKED

SHAPES = [(150, 290), (260, 70)]


@pytest.mark.parametrize("variant", [PACKED])
def test_packed_equals_one_call_per_sequence(backend, variant):
    q_edges, k_edges = np.array([0, 130, 131, 131, 400]), np.array([0, 7, 200, 250, 390])
    q, k, v, dout = variant.inputs(400, 390, batch=(), heads=(2, 1))
    options = variant.neutral(q, k, cu_seqlens_q=q_edges, cu_seqlens_k=k_edges)
    slopes = options["alibi_slopes"] = np.linspace(0, 0.03, 8, dtype=np.float32).reshape(4, 2)
    found = backend.results(q, k, v, dout, **options)
    for n in range(4):
        rows, keys = slice(*q_edges[n : n + 2]), slice(*k_edges[n : n + 2])
        alone = {name: found[name][None, keys if name in ("dk", "dv") else rows] for name in ("out", "dq", "dk", "dv")}
        truth = Truth(q[None, rows], k[None, keys], v[None, keys], dout[None, rows], alibi_slopes=slopes[n])
        truth.check(alone | {"lse": found["lse"][None, :, rows]})


@pytest.mark.parametrize("variant", [MASKED])
@pytest.mark.parametrize(("q_length", "kv_length"), SHAPES)
def test_window_key_range_mask_and_bias_agree(backend, variant, q_length, kv_length):
    q, k, v, dout = variant.inputs(q_length, kv_length)
    p, j = np.arange(q_length)[:, None] + kv_length - q_length, np.arange(kv_length)
    mask = (p - 70 <= j) & (j <= p + 5)
    spellings = [
        {"window": (70, 5)},
        {"key_range": (p.T - 70, p.T + 6)},
        {"mask": mask},
        {"bias": np.where(mask, 0, -np.inf).astype(np.float32)},
    ]
    for spelling, other in itertools.pairwise([*spellings, spellings[0]]):
        found = backend.results(q, k, v, dout, **variant.neutral(q, k, **spelling))
        Truth(q, k, v, dout, **other).check({name: found[name] for name in ("out", "lse", "dq", "dk", "dv")})


@pytest.mark.parametrize("variant", [CAUSAL])
@pytest.mark.parametrize(("q_length", "kv_length"), SHAPES)
@pytest.mark.parametrize("q_offset", [None, 0])
def test_causal_equals_a_triangular_mask(backend, variant, q_length, kv_length, q_offset):
    arrays = variant.inputs(q_length, kv_length)
    mask = np.tri(q_length, kv_length, kv_length - q_length if q_offset is None else q_offset, dtype=bool)
    Truth(*arrays, mask=mask).check(backend.results(*arrays, causal=True, q_offset=q_offset))


@pytest.mark.parametrize("variant", [PACKED])
@pytest.mark.parametrize(("q_length", "kv_length"), SHAPES)
def test_alibi_equals_its_bias(backend, variant, q_length, kv_length):
    q, k, v, dout = variant.inputs(q_length, kv_length, batch=(), heads=(2, 1))
    slopes = np.array([0.03, 0.004], np.float32)
    distances = abs(np.arange(q_length)[:, None] + kv_length - q_length - np.arange(kv_length))
    bias = -slopes[None, :, None, None].astype(np.float64) * distances
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, alibi_slopes=slopes))
    Truth(q[None], k[None], v[None], dout[None], bias=bias).check({name: x[None] for name, x in found.items()})


@pytest.mark.parametrize("variant", [PACKED])
def test_lengths_equal_shorter_arrays(backend, variant):
    q, k, v, dout = variant.inputs(200, 300, batch=())
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, q_lens=[131], kv_lens=[140], q_offset=0))
    cut = {name: found[name][None, : 140 if name in ("dk", "dv") else 131] for name in ("out", "dq", "dk", "dv")}
    Truth(q[None, :131], k[None, :140], v[None, :140], dout[None, :131]).check(cut)
