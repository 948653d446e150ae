"""Values that broke other attention libraries: empty rows, extreme scores, garbage, and conventions."""

import emulator
import numpy as np
import pytest
from support.accuracy import Truth, assert_same_bits, check
from support.backends import Emulated, unchecked
from support.strategies import for_all
from support.variants import (
    ALL_DENSE,
    ALL_PACKED,
    CAPPED,
    CAUSAL,
    DOUBLE,
    FULL,
    MASKED,
    ODD,
    PACKED,
    PADDED,
    SINGLE,
    UNEVEN,
    variant,
)

LOWEST = np.finfo(np.float32).min


def wide(x):
    return x.astype(np.float64)


@pytest.mark.parametrize("variant", [MASKED])
@pytest.mark.parametrize("hiding", [False, -np.inf, LOWEST, -1e8])
@pytest.mark.parametrize("sink", [None, 1.5, -np.inf])
def test_empty_rows(backend, variant, hiding, sink):
    q, k, v, dout = variant.inputs(8, 8)
    mask = np.tile(np.arange(8)[:, None] < 4, 8)
    given = {"mask": mask} if hiding is False else {"bias": np.where(mask, 0, hiding).astype(np.float32)}
    sinks = None if sink is None else np.array([sink], np.float32)
    found = check(backend, q, k, v, dout, **variant.neutral(q, k, sinks=sinks, **given))
    assert not found["out"][:, 4:].any()
    assert not found["dq"][:, 4:].any()
    np.testing.assert_allclose(found["lse"][..., 4:], -np.inf if sink is None else sink, rtol=1e-6)


@pytest.mark.parametrize("variant", [MASKED])
def test_the_lowest_bias_on_whole_tiles_hides_them(backend, variant):
    q, k, v, dout = variant.inputs(70, 192)
    bias = np.zeros((70, 192), np.float32)
    bias[:, :128] = LOWEST
    found = check(backend, q, k, v, dout, **variant.neutral(q, k, bias=bias))
    Truth(q, k[:, 128:], v[:, 128:], dout).check({name: found[name] for name in ("out", "lse", "dq")})
    assert not found["dbias"][:, :128].any()


@pytest.mark.parametrize("variant", [MASKED])
def test_a_nan_bias_spoils_its_own_row_only(backend, variant):
    q, k, v, _ = variant.inputs(20, 150)
    bias = np.zeros((20, 150), np.float32)
    bias[3, 140] = np.nan
    found = check(backend, q, k, v, **variant.neutral(q, k, bias=bias))
    assert np.isnan(found["out"][0, 3]).all()
    assert np.isnan(found["lse"]).sum() == 1


@pytest.mark.parametrize("variant", [MASKED])
def test_a_nan_bias_in_a_sequence_with_no_queries_has_no_effect(backend, variant):
    q, k, v, dout = variant.inputs(20, 20, batch=(2,))
    bias = np.zeros((2, 1, 20, 20), np.float32)
    bias[1] = np.nan
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, bias=bias, q_lens=np.array([20, 0])))
    assert not [name for name in ("out", "dq", "dk", "dv", "dbias") if wide(found[name][1]).any()]


@pytest.mark.parametrize(
    ("variant", "score"), [(FULL, -120), (ODD, -120), (CAUSAL, -15), (UNEVEN, -15), (SINGLE, -120)]
)
@pytest.mark.parametrize("length", [64, 141])
def test_strongly_negative_scores_on_partial_tiles(backend, variant, score, length):
    """A zero-filled key past the end scores 0, and exp(0 - lse) overflows unless it is hidden."""
    q, k, v, dout = variant.inputs(length, length)
    level = (-score / variant.head_size**0.5) ** 0.5
    q, k = (wide(q) / 8 + level).astype(q.dtype), (wide(k) / 8 - level).astype(k.dtype)
    found = check(backend, q, k, v, dout, normal=False, **variant.neutral(q, k))
    assert found["lse"].max() < score + 12


@pytest.mark.parametrize("variant", [CAUSAL, CAPPED, PACKED])
@pytest.mark.parametrize("sink", [13, 17, 25])
def test_a_sink_that_makes_out_underflow_keeps_its_gradient(backend, variant, sink):
    """Loss scaling makes dout large, so dsinks is an ordinary number even where `out` is rounded to zero."""
    q, k, v, dout = variant.inputs(70, 90, batch=() if "packed" in variant else (2,), heads=(2, 1))
    given = {"sinks": np.array([sink, 0], np.float32)} | ({"softcap": 20.0} if "softcap" in variant else {})
    arrays, options = (q, k, v, 256 * dout), variant.neutral(q, k, **given)
    found = check(backend, *arrays, normal=False, **options)
    np.testing.assert_allclose(found["dsinks"][0], Truth(*arrays, **options).exact["dsinks"][0], rtol=1e-3)


@pytest.mark.parametrize("variant", [CAUSAL])
def test_a_block_of_keys_leaves_dsinks_to_a_subnormal_out(backend, variant):
    q, k, v, dout = variant.inputs(70, 90)
    options = {"causal": True, "q_offset": 20, "sinks": np.array([13], np.float32)}
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    share = backend.attention_backward(dout, q, k[:, :30], v[:, :30], out, lse, **options)
    expected = -(np.exp(13 - wide(lse[0, 0])) * (wide(dout) * wide(out)).sum(-1)[0, :, 0]).sum()
    np.testing.assert_allclose(share.dsinks, expected, rtol=5e-3)


@pytest.mark.parametrize("variant", [CAUSAL, UNEVEN, FULL, SINGLE])
def test_one_query_on_one_key(backend, variant):
    q, k, v, dout = ((3 * wide(x)).astype(x.dtype) for x in variant.inputs(1, 1))
    found = check(backend, q, k, v, dout, normal=False, **variant.neutral(q, k))
    np.testing.assert_allclose(wide(found["out"]), wide(v), rtol=1e-5)
    np.testing.assert_allclose(wide(found["dv"]), wide(dout), rtol=1e-5)
    assert max(abs(wide(found[name])).max() for name in ("dq", "dk")) < 1e-3


@pytest.mark.parametrize("variant", [FULL, ODD, MASKED, variant("bfloat16", 64)])
@pytest.mark.parametrize("length", [1, 300])
def test_the_rounding_of_a_huge_maximum_stays_out_of_the_exponent(backend, variant, length):
    q, k, v, dout = variant.inputs(length, length)
    q[...] = k[...] = v[...] = 133120
    found = backend.results(q, k, v, dout, **variant.neutral(q, k))
    np.testing.assert_array_equal(wide(found["out"]), 133120)
    np.testing.assert_allclose(found["lse"], 133120.0**2 * variant.head_size**0.5, rtol=1e-5)
    assert not [name for name, x in found.items() if not np.isfinite(wide(x)).all()]


@pytest.mark.parametrize("variant", [FULL, UNEVEN, DOUBLE])
def test_the_running_maximum_starts_at_minus_infinity(backend, variant):
    q, k, v, dout = variant.inputs(1, 2)
    q[...], k[...] = 32, -64
    found = backend.results(q, k, v, dout)
    Truth(0 * q, k, v).check({"out": found["out"]})
    assert not [name for name, x in found.items() if not np.isfinite(wide(x)).all()]


@pytest.mark.parametrize("variant", [CAUSAL, FULL, SINGLE, DOUBLE])
@pytest.mark.parametrize("reach", [5, 40, 3000])
@pytest.mark.parametrize("start", [0, -1])
def test_scores_that_keep_rising_or_falling(backend, variant, reach, start):
    """The running maximum moves in every tile for some rows, by little or by much, and never for their neighbours."""
    q, k, v, dout = variant.inputs(70, 900)
    level = (reach * variant.head_size**0.5) ** 0.5
    q[0, :, 0, 0] = level * np.random.default_rng(1).uniform(-1, 1, 70)
    k[0, :, 0, 0] = level * np.linspace(start, 1, 900)
    check(backend, q, k, v, dout, normal=False, **variant.neutral(q, k))


@pytest.mark.parametrize("variant", [CAPPED])
def test_softcap_saturates(backend, variant):
    q, k, v, dout = variant.inputs(3, 4)
    q[...], k[...] = 0, 0
    q[..., 0], k[0, :, 0, 0] = 100, [50, -100, 50, -100]
    found = check(backend, q, k, v, dout, normal=False, **variant.neutral(q, k, scale=1.0, softcap=50.0, q_offset=3))
    np.testing.assert_allclose(found["lse"], 50 + np.log(2), rtol=1e-3)
    Truth(0 * q, k[:, ::2], v[:, ::2]).check({"out": found["out"]})


@pytest.mark.parametrize("variant", [variant("float16", 64, "causal reversed")])
def test_a_scale_of_zero_or_below(backend, variant):
    q, k, v, dout = variant.inputs(200, 200)
    uniform = check(backend, q, k, v, dout, causal=True, scale=0.0)
    np.testing.assert_allclose(uniform["lse"][0, 0], np.log(np.arange(1, 201)), atol=1e-5)
    reverse = check(backend, q, k, v, dout, causal=True, scale=-0.125)
    Truth(-q, k, v, causal=True).check({name: reverse[name] for name in ("out", "lse")})


@pytest.mark.parametrize("variant", [PACKED])
def test_a_slope_too_steep_to_divide_by_the_scale_leaves_each_query_its_own_key(backend, variant):
    q, k, v, _ = variant.inputs(30, 30, batch=(), heads=(1, 1))
    found = backend.results(q, k, v, **variant.neutral(q, k, scale=1e-7, alibi_slopes=np.float32([1e37])))
    np.testing.assert_array_equal(found["out"], v)


@pytest.mark.parametrize("variant", [ALL_DENSE, ALL_PACKED])
def test_nan_in_the_padding_gives_the_bits_of_zeros(backend, variant):
    @for_all(backend, variant, share=0.25)
    def _(case):
        *arrays, options = case.build()
        dirty = [None if x is None else x.copy() for x in arrays]
        clean = [None if x is None else np.where(np.isnan(x), np.zeros_like(x), x) for x in dirty]
        assert_same_bits(*(unchecked(backend).results(*given, **options) for given in (dirty, clean)))


@pytest.mark.parametrize("variant", [PADDED])
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_in_every_input_past_the_lengths(backend, variant, garbage):
    q, k, v, dout = variant.inputs(128, 128)
    bias, dlse = np.zeros((128, 128), q.dtype), np.ones((1, 1, 128), np.float32)
    options = {"q_lens": np.array([45]), "kv_lens": np.array([32]), "bias": bias, "sinks": np.ones(1, np.float32)}
    options |= {"softcap": 20.0, "dropout": 0.1, "seed": 1}
    truth = Truth(q, k, v, dout, dlse, **options)
    q[:, 45:] = dout[:, 45:] = k[:, 32:] = v[:, 32:] = bias[45:] = bias[:, 32:] = dlse[..., 45:] = garbage
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    truth.check({"out": out, "lse": lse})
    out[:, 45:] = lse[..., 45:] = garbage
    truth.check(vars(backend.attention_backward(dout, q, k, v, out, lse, dlse=dlse, bias_grad=True, **options)))


@pytest.mark.parametrize("variant", [PACKED])
@pytest.mark.parametrize(("total", "first", "last"), [(10, 0, 8), (400, 0, 8), (400, 150, 200), (10, 0, 0)])
def test_rows_outside_the_packed_offsets_are_zero(backend, variant, total, first, last):
    arrays = variant.inputs(total, total, batch=(), heads=(2, 1))
    outside = np.r_[:first, last:total]
    for x in arrays:
        x[outside] = np.nan
    edges = np.array([first, last], np.int32)
    found = check(backend, *arrays, **variant.neutral(*arrays[:2], cu_seqlens_q=edges, cu_seqlens_k=edges))
    assert not any(found[name][outside].any() for name in ("out", "dq", "dk", "dv"))
    assert (found["lse"][:, outside] == -np.inf).all()


@pytest.mark.parametrize("variant", [PADDED])
@pytest.mark.parametrize(("dtype", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 5), (np.int64, 2**63 - 1)])
def test_device_lengths_are_clamped(backend, variant, dtype, far):
    arrays = variant.inputs(40, 150, batch=(4,))
    options = variant.neutral(*arrays[:2], softcap=20.0, dropout=0.1, seed=1)
    lengths = {"q_lens": np.array([far, -3, 41, 7], dtype), "kv_lens": np.array([151, 9, far, -far], dtype)}
    truth = Truth(*arrays, q_lens=[40, 0, 40, 7], kv_lens=[150, 9, 150, 0], **options)
    truth.check(unchecked(backend).results(*arrays, **lengths, **options))


@pytest.mark.parametrize("variant", [PACKED])
@pytest.mark.parametrize(("dtype", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32 + 5)])
def test_device_offsets_are_clamped(backend, variant, dtype, far):
    arrays = variant.inputs(150, 170, batch=())
    truth = Truth(*arrays, cu_seqlens_q=[0, 20, 150, 150], cu_seqlens_k=[0, 30, 170, 170])
    edges = {"cu_seqlens_q": np.array([-far, 20, 151, far], dtype), "cu_seqlens_k": np.array([-1, 30, far, far], dtype)}
    truth.check(unchecked(backend).results(*arrays, **variant.neutral(*arrays[:2], **edges)))


@pytest.mark.skipif(not emulator.available(), reason="needs the emulator")
def test_rows_of_no_sequence_read_no_slopes_before_hopper():
    """The forward kernel treats their negative number differently there, and the emulator sees any stray read."""
    q, k, v, _ = PACKED.inputs(60, 60, batch=())
    edges = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.array([5, 20, 50]))
    slopes = np.array([[0.5], [0.25]], np.float32)
    check(Emulated("portable", 80), q, k, v, **edges, alibi_slopes=slopes)


@pytest.mark.parametrize("variant", [PACKED])
def test_device_offsets_that_decrease_do_no_harm(backend, variant):
    """They have no meaning, but the call must end, stay within its arrays, and leave the next one right."""
    q, k, v, dout = variant.inputs(300, 300, batch=())
    edges = np.array([0, 290, 10, 300, 0, 300, 5], np.int32)
    unchecked(backend).results(q, k, v, dout, **variant.neutral(q, k, cu_seqlens_q=edges, cu_seqlens_k=edges[::-1]))
    check(backend, q, k, v, dout, **variant.neutral(q, k))


@pytest.mark.parametrize("variant", [CAUSAL])
@pytest.mark.parametrize(("dtype", "far"), [(np.int32, 2**31 - 1), (np.int64, 2**32), (np.int64, 2**63 - 1)])
def test_far_query_offsets_do_not_wrap(backend, variant, dtype, far):
    arrays = variant.inputs(20, 150, batch=(2,))
    truth = Truth(*arrays, causal=True, q_offset=[1000, -1000])
    truth.check(backend.results(*arrays, causal=True, q_offset=np.array([far, -far], dtype)))


@pytest.mark.parametrize("variant", [MASKED])
@pytest.mark.parametrize("far", [2**31 - 1, 2**32, 2**63 - 1])
def test_far_windows_and_key_ranges_do_not_wrap(backend, variant, far):
    arrays = variant.inputs(20, 150)
    key_range = (np.full((1, 20), -far), np.full((1, 20), far))
    found = backend.results(*arrays, **variant.neutral(*arrays[:2], window=(far, far), key_range=key_range))
    Truth(*arrays, **variant.neutral(*arrays[:2])).check(found)


def keys_seen(backend, variant, q_length, kv_length, **options):
    """With q = 0, exp(lse) counts each query's keys."""
    q, k, v, dout = variant.inputs(q_length, kv_length)
    return np.exp(check(backend, 0 * q, k, v, dout, normal=False, **variant.neutral(q, k, **options))["lse"][0, 0])


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE])
def test_causal_aligns_the_last_query_with_the_last_key(backend, variant):
    np.testing.assert_allclose(keys_seen(backend, variant, 2, 5), [4, 5], rtol=1e-5)
    np.testing.assert_allclose(keys_seen(backend, variant, 5, 2), [0, 0, 0, 1, 2], rtol=1e-5)
    np.testing.assert_allclose(keys_seen(backend, variant, 2, 5, q_offset=0), [1, 2], rtol=1e-5)


@pytest.mark.parametrize("variant", [MASKED])
def test_a_window_includes_both_ends(backend, variant):
    np.testing.assert_allclose(keys_seen(backend, variant, 300, 300, window=(3, 0)), [1, 2, 3] + [4] * 297, rtol=1e-5)


@pytest.mark.parametrize("variant", [FULL, DOUBLE])
def test_lse_is_a_natural_logarithm(backend, variant):
    np.testing.assert_allclose(np.log(keys_seen(backend, variant, 3, 8)), 2.0794, atol=1e-4)


@pytest.mark.parametrize("variant", [MASKED])
def test_a_shared_float32_bias_gets_a_float32_gradient(backend, variant):
    arrays = variant.inputs(140, 140, batch=(3,), heads=(2, 2))
    bias = np.random.default_rng(1).standard_normal((1, 2, 140, 140), np.float32)
    dbias = check(backend, *arrays, **variant.neutral(*arrays[:2], bias=bias))["dbias"]
    assert (dbias.dtype, dbias.shape) == (np.float32, bias.shape)


@pytest.mark.parametrize("variant", [CAUSAL, FULL, DOUBLE])
def test_a_loss_on_lse_alone(backend, variant):
    q, k, v, dout = variant.inputs(140, 200, heads=(2, 1))
    dlse = np.broadcast_to(np.ones((), np.float64 if variant is DOUBLE else np.float32), (1, 2, 140))
    found = check(backend, q, k, v, np.zeros_like(dout), dlse, **variant.neutral(q, k))
    assert found["dq"].any()
    assert not found["dv"].any()
