"""The generator's statistics, and that every backend draws the same mask from it."""

import numpy as np
import pytest
from support.variants import ALL_DENSE, DROPPED, PADDED

from cuflash import _dropout

# Thousands of statistics are checked below. A fair generator puts one past 6 deviations with odds of 2e-9.
DEVIATIONS = 6


def keep_mask(dropout=0.5, seed=0, sequence=0, head=0, shape=(512, 512), corner=0):
    return _dropout.keep_mask(dropout, seed, sequence, head, *(corner + np.arange(size) for size in shape))


def standardised(dropout=0.5, **arguments):
    rate = 1 - 1 / _dropout.keep_scale(dropout)
    return (keep_mask(dropout, **arguments) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def deviations(samples):
    """How far the mean of independent samples, each of variance 1, is from 0."""
    return abs(samples.sum()) / np.sqrt(samples.size)


@pytest.mark.parametrize("dropout", [1e-9, 1e-3, 0.1, 0.25, 0.5, 0.9, 0.999, 1 - 1e-9])
def test_the_rate_is_as_asked_and_the_mean_unbiased(dropout):
    kept = keep_mask(dropout, shape=(1024, 1024))
    assert 0 < kept.mean() < 1
    assert abs(1 - kept.mean() - dropout) < 1 / 256
    assert deviations(standardised(dropout, shape=(1024, 1024))) < DEVIATIONS


@pytest.mark.parametrize("dropout", [0.1, 0.5])
@pytest.mark.parametrize(("seed", "corner"), [(0, 0), (1, 0), (2**63, 1 << 20)])
def test_no_two_places_are_correlated(dropout, seed, corner):
    x = standardised(dropout, seed=seed, corner=corner)
    # The correlation at every distance along rows, columns and both, at once.
    correlations = np.fft.irfft2(abs(np.fft.rfft2(x)) ** 2) / np.sqrt(x.size)
    correlations[0, 0] = 0
    correlations[::256, ::256] /= np.sqrt(2)  # half way round, each pair is counted twice
    assert abs(correlations).max() < DEVIATIONS


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_and_columns_are_fair_and_unrelated(transposed):
    x = standardised(shape=(2048, 256)).T if transposed else standardised(shape=(256, 2048))
    assert max(map(deviations, x)) < DEVIATIONS
    assert abs(np.triu(x @ x.T, 1)).max() / np.sqrt(2048) < DEVIATIONS


@pytest.mark.parametrize("step", [1, 2, 8, 16, 64])
def test_the_corners_of_a_rectangle_are_unrelated(step):
    """A row's bits xor a column's would pass every test of pairs, and fail this one."""
    x = standardised()
    assert deviations(x[:-step, :-step] * x[step:, :-step] * x[:-step, step:] * x[step:, step:]) < DEVIATIONS


def test_heads_sequences_and_neighbouring_seeds_are_unrelated():
    seeds = [0, 1, 2, 3, 2**32, 2**32 + 1, 2**63, 2**64 - 1]
    streams = [
        standardised(seed=seed, sequence=sequence, head=head, shape=(128, 128)).ravel()
        for seed in seeds
        for sequence in range(3)
        for head in range(4)
    ]
    assert abs(np.triu(np.inner(streams, streams), 1)).max() / 128 < DEVIATIONS


@pytest.mark.parametrize("variant", [PADDED, DROPPED, ALL_DENSE])
@pytest.mark.parametrize("seed", [7, -1, np.array([2**63 + 5], np.uint64), np.array(-2, np.int32)], ids=repr)
def test_both_passes_use_exactly_the_generators_mask(backend, variant, seed):
    """With equal scores and rows of the identity as v and dout, out and dv show single weights."""
    packed, length, size = "packed" in variant, 200, variant.head_size
    q, k, v, dout = (np.zeros_like(x) for x in variant.inputs(length, length, batch=(2,), heads=(2, 2)))
    shown = np.sort(np.random.default_rng(0).permutation(length)[:size])
    v[:, shown, :, np.arange(size)] = dout[:, shown, :, np.arange(size)] = 1
    given = {"dropout": 0.3, "seed": seed, "q_offset": length}
    given |= {"softcap": 30.0} if "softcap" in variant else {}
    given |= {"kv_lens": [length] * 2} if "lengths" in variant else {}
    given |= {"scale": -1.0} if "reversed" in variant else {}
    if packed:
        q, k, v, dout = (x.reshape(2 * length, 2, size) for x in (q, k, v, dout))
        given |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.array([0, length, 2 * length]))
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, **given))

    out, dv = (found[name].reshape(2, length, 2, size) != 0 for name in ("out", "dv"))
    for sequence, head in np.ndindex(2, 2):
        kept = keep_mask(0.3, np.asarray(seed).item() % 2**64, sequence, head, (length, length))
        np.testing.assert_array_equal(out[sequence, :, head], kept[:, shown], "forward")
        np.testing.assert_array_equal(dv[sequence, :, head], kept[shown].T, "backward")
