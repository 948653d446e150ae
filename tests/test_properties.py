"""Out, lse and every gradient against the reference, over the whole pool of variants."""

import functools
import itertools

import numpy as np
import pytest
from support.accuracy import Truth, check
from support.cases import Case
from support.variants import ALL_DENSE, ALL_PACKED, CORE, FEATURES, OPTIONS, PLAIN, WIDE


@functools.lru_cache(maxsize=2)
def truth_of(case):
    """The backends take their turns on one variant before the next."""
    *arrays, options = case.build()
    return Truth(*arrays, **options)


def check_case(backend, case):
    *arrays, options = case.build()
    found = check(backend, *arrays, normal=case.normal, truth=truth_of(case), **options)
    assert not [name for name, x in found.items() if np.isnan(x).any()], "the reference has these NaN too"


@pytest.mark.parametrize("variant", CORE + WIDE)
def test_long_sequences(backend, variant):
    """However few cases are drawn: several tiles each way, the last ones partial, and then maxima that jump."""
    check_case(backend, Case(variant, 397, 530, sinks=True, dlse=True, seed=1))
    check_case(backend, Case(variant, 140, 600, group=1, values="large", seed=4))


@pytest.mark.parametrize("variant", [*PLAIN[:4], ALL_DENSE, ALL_PACKED])
def test_more_tiles_than_blocks(backend, variant):
    """A persistent block carries its barriers and buffers from one tile to the next."""
    check_case(backend, Case(variant, 200, 140, batch=(2,), kv_heads=80 if backend.on_gpu else 3, group=1, seed=2))


def test_core_pool_has_every_pair_of_options():
    refused = [{"packed", "mask"}, {"packed", "bias"}]
    for pair in map(set, itertools.combinations(OPTIONS, 2)):
        assert any(pair <= variant.options for variant in CORE) == (pair not in refused), pair


def test_core_pool_has_every_feature_without_each_other():
    for present, absent in itertools.permutations(FEATURES, 2):
        assert any(present in variant and absent not in variant for variant in CORE), (present, absent)


def test_core_pool_has_all_options_at_once():
    assert ALL_DENSE.options == set(OPTIONS) - {"packed"}
    assert ALL_PACKED.options == set(OPTIONS) - {"mask", "bias"}
