"""Every function against float64, on drawn cases of the whole pool of variants. `make long` runs this file alone."""

import numpy as np
import pytest
from support.accuracy import check
from support.backends import unchecked
from support.cache_truth import assert_merged, check_append, check_decode
from support.strategies import cache_cases, for_all, merge_cases
from support.variants import CACHE_POOL, CORE, WIDE


@pytest.mark.parametrize("variant", CACHE_POOL)
def test_decode(backend, variant):
    @for_all(backend, variant, cache_cases, share=0.5)
    def _(case):
        *arrays, options = case.decode()
        check_decode(backend, *arrays, normal=case.values == "normal", **options)


@pytest.mark.parametrize("variant", CORE + WIDE)
def test_attention_and_its_gradients(backend, variant):
    @for_all(backend, variant)
    def _(case):
        *arrays, options = case.build()
        found = check(
            unchecked(backend) if case.placement == "wild" else backend, *arrays, normal=case.normal, **options
        )
        assert not [name for name, x in found.items() if np.isnan(x).any()], "the reference has these NaN too"


@pytest.mark.parametrize("variant", CACHE_POOL)
def test_append(backend, variant):
    @for_all(backend, variant, cache_cases, share=0.4)
    def _(case):
        *arrays, options = case.append()
        check_append(backend, *arrays, **options)


@pytest.mark.parametrize("dtypes", ["float16", "bfloat16", "float16 bfloat16 float32", "float32 float64"])
def test_merge(backend, dtypes):
    @for_all(backend, tuple(dtypes.split()), merge_cases, share=0.5)
    def _(case):
        outs, lses = case.build()
        assert_merged(*backend.merge(outs, lses, layout=case.layout), outs, lses, case.layout)
