"""What must hold between two calls."""

import dataclasses

import numpy as np
import pytest
from support.accuracy import Truth, assert_same_bits, check
from support.cases import Case
from support.strategies import for_all
from support.variants import ALL_DENSE, ALL_PACKED, CAUSAL, DOUBLE, FULL, MASKED, SINGLE


def batched(case):
    """The case's arrays as (..., length, heads, channels), with normal random values."""
    storages = tuple(storage.replace("repeated", "compact") for storage in case.storages)
    plain = {"layout": "bshd", "values": "normal", "storages": storages, "placement": "device"}
    return dataclasses.replace(case, batch=case.batch or (1,), **plain).build()


@pytest.mark.parametrize("variant", [FULL, DOUBLE])
def test_the_order_of_keys_does_not_matter(backend, variant):
    @for_all(backend, variant, share=0.25)
    def _(case):
        q, k, v, dout, dlse, options = batched(case)
        order = np.random.default_rng(case.seed).permutation(k.shape[-3])
        found = backend.results(q, k.take(order, -3), v.take(order, -3), dout, dlse, **options)
        found |= {name: found[name].take(order.argsort(), -3) for name in ("dk", "dv")}
        Truth(q, k, v, dout, dlse, **options).check(found)


@pytest.mark.parametrize("variant", [CAUSAL, ALL_DENSE])
def test_grouped_heads_equal_repeated_heads(backend, variant):
    @for_all(backend, variant, share=0.25)
    def _(case):
        q, k, v, dout, dlse, options = batched(case)
        found = backend.results(q, k.repeat(case.group, -2), v.repeat(case.group, -2), dout, dlse, **options)
        for name, like in (("dk", k), ("dv", v)):
            shares = found[name].astype(np.float64).reshape(*like.shape[:-1], case.group, like.shape[-1])
            found[name] = shares.sum(-2)
        Truth(q, k, v, dout, dlse, **options).check(found)


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE])
@pytest.mark.parametrize("prefix", [1, 128, 201])
def test_a_causal_prefix_ignores_what_follows(backend, variant, prefix):
    q, k, v, _ = variant.inputs(300, 300, heads=(2, 1))
    whole = backend.results(q, k, v, causal=True)
    truth = Truth(q[:, :prefix], k[:, :prefix], v[:, :prefix], causal=True)
    truth.check({"out": whole["out"][:, :prefix], "lse": whole["lse"][..., :prefix]})

    k[:, prefix:], v[:, prefix:] = 100, -1000
    np.testing.assert_array_equal(backend.attention(q, k, v, causal=True)[:, :prefix], whole["out"][:, :prefix])


@pytest.mark.parametrize("variant", [CAUSAL, FULL, SINGLE, ALL_PACKED])
def test_the_forward_pass_repeats_bit_for_bit(backend, variant):
    @for_all(backend, variant, share=0.25)
    def _(case):
        q, k, v, _, _, options = dataclasses.replace(case, placement="device").build()
        first = backend.results(q, k, v, **options)
        assert_same_bits(first, backend.results(q, k, v, **options))
        assert_same_bits({"out": first["out"]}, {"out": backend.attention(q, k, v, **options)})


@pytest.mark.parametrize("variant", [MASKED, ALL_DENSE, ALL_PACKED])
def test_the_deterministic_backward_pass_repeats_bit_for_bit(backend, variant):
    """Every gradient is a sum across blocks here: over key tiles, a group of heads, or the batch."""
    length, runs = (700, 200 if variant is MASKED else 20) if backend.on_gpu else (270, 1)
    q, k, v, dout, dlse, options = Case(variant, length, length, batch=(2,), group=3, sinks=True, seed=3).build()
    options["window"] = (length, length)
    if "bias" in variant:
        options["bias"] = np.random.default_rng(0).standard_normal((1, 1, length, length)).astype(variant.bias_dtype)
    first = backend.results(q, k, v, dout, dlse, **options)
    assert first["dq"].any()
    for _ in range(runs):
        assert_same_bits(first, backend.results(q, k, v, dout, dlse, **options))


@pytest.mark.parametrize("variant", [CAUSAL, FULL, DOUBLE])
@pytest.mark.parametrize("cut", [1, 150])
def test_blocks_of_keys_share_out_the_gradients(backend, variant, cut):
    q, k, v, dout = variant.inputs(200, 330, heads=(2, 1))
    dlse = np.random.default_rng(1).standard_normal((1, 2, 200))
    options = variant.neutral(q, k)
    out, lse = backend.attention(q, k, v, return_lse=True, **options)
    options["dlse"] = dlse.astype(lse.dtype)
    first, second = (
        backend.attention_backward(dout, q, k[:, keys], v[:, keys], out, lse, q_offset=130 - keys.start, **options)
        for keys in (slice(0, cut), slice(cut, None))
    )
    found = {
        "dq": first.dq.astype(np.float64) + second.dq.astype(np.float64),
        "dk": np.concatenate([first.dk, second.dk], 1),
        "dv": np.concatenate([first.dv, second.dv], 1),
    }
    Truth(q, k, v, dout, **options).check(found)


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE, DOUBLE])
@pytest.mark.parametrize("heads", [(6, 1), (12, 2), (7, 1), (14, 2)], ids=str)
def test_few_keys_under_many_heads_are_shared_out(backend, variant, heads):
    """So few tiles of keys would leave most of a card idle."""
    q, k, v, dout = variant.inputs(260, 140, batch=(2,), heads=heads)
    check(backend, q, k, v, dout, **variant.neutral(q, k))
