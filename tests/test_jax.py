"""JAX: jit, grad, vmap and keys."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support.frameworks import DEVICES, assert_accurate, assert_identical, inputs, jax_device, normal

import cuflash

jax = pytest.importorskip("jax")
jnp = jax.numpy
on_each_device = pytest.mark.parametrize("device", DEVICES, indirect=True)
causal = functools.partial(cuflash.attention, causal=True)


@pytest.fixture(autouse=True)
def device(request):
    with jax.default_device(jax_device(getattr(request, "param", "cpu"))):
        yield


def arrays_of(arrays):
    return [jnp.asarray(array) for array in arrays]


def small(shape=(1, 5, 2, 4)):
    return arrays_of(normal(shape, shape, shape, dtype=np.float32))


def results(function, dout, *arrays):
    out, pullback = jax.vjp(function, *arrays)
    return dict(zip(("out", "dq", "dk", "dv"), (out, *pullback(dout)), strict=True))


def under_scan(function):
    return lambda *arrays: jax.lax.scan(lambda _, x: (None, function(*x)), None, [x[None] for x in arrays])[1][0]


@on_each_device
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.checkpoint, under_scan], ids=["eager", "jit", "remat", "scan"]
)
def test_gradients_under(transform):
    q, k, v, dout = arrays_of(inputs())
    assert_accurate(results(transform(causal), dout, q, k, v), q, k, v, dout, causal=True)


@on_each_device
def test_a_jitted_step_reaches_every_input_through_out_and_lse():
    q, k, v, dout = arrays_of(inputs())
    bias, sinks, dlse = normal((1, 4, 150, 150), (4,), (2, 4, 150), dtype=np.float32, seed=1)

    @jax.jit
    def step(lengths, seed, *learned):
        def function(q, k, v, bias, sinks):
            options = {"kv_lens": lengths, "dropout": 0.25, "seed": seed}
            return cuflash.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)

        outputs, pullback = jax.vjp(function, *learned)
        return *outputs, *pullback((dout, dlse))

    names = ("out", "lse", "dq", "dk", "dv", "dbias", "dsinks")
    found = dict(zip(names, step(jnp.array([150, 70]), -7, q, k, v, bias, sinks), strict=True))
    assert_accurate(found, q, k, v, dout, dlse, bias=bias, sinks=sinks, kv_lens=[150, 70], dropout=0.25, seed=-7)


@on_each_device
def test_vmap_over_sequences_and_heads_is_one_call():
    q, k, v, dout = arrays_of(normal(*[(2, 150, 4, 64)] * 4))
    mapped = jax.vmap(jax.vmap(causal, 1, 1))
    assert_accurate(results(jax.jit(mapped), dout, q, k, v), q, k, v, dout, causal=True)
    assert "while" not in jax.jit(mapped).lower(q, k, v).as_text()


@on_each_device
def test_vmap_with_a_key_per_example():
    q, k, v, _ = arrays_of(inputs())
    keys = jax.random.split(jax.random.key(0), 2)
    outs = jax.vmap(lambda key: causal(q, k, v, dropout=0.5, seed=key))(keys)
    for key, out in zip(keys, outs, strict=True):
        assert_identical(out, causal(q, k, v, dropout=0.5, seed=key))
    assert (outs[0] != outs[1]).any()


@pytest.mark.parametrize(
    ("shape", "learned", "fixed"),
    [
        ((2, 5, 2, 4), {"bias": (5, 5)}, {"kv_lens": 4, "alibi_slopes": [1, 2], "mask": np.tri(5, dtype=bool)}),
        ((2, 5, 2, 4), {"sinks": (2,)}, {"key_range": (1, None), "layout": "bshd"}),
        ((2, 2, 5, 4), {"bias": (2, 1, 1, 5)}, {"dropout": 0.5, "seed": 1, "layout": "bhsd"}),
        ((5, 4), {"bias": (5, 5)}, {"causal": True, "q_offset": -1, "layout": "bhsd"}),
        ((5, 2, 4), {}, {"cu_seqlens_q": [0, 2, 5]}),
    ],
    ids=lambda value: "+".join(map(str, value)),
)
@pytest.mark.parametrize("mapped", ["all", "q", "the last"])
def test_vmap_of_grad_equals_a_loop(shape, learned, fixed, mapped):
    def loss(arrays):
        out, lse = cuflash.attention(**arrays, **fixed, return_lse=True)
        return jnp.sin(out).sum() + jnp.exp(lse).sum()

    shapes = dict.fromkeys("qkv", shape) | learned
    stacks = dict(zip(shapes, arrays_of(normal(*[(3, *x) for x in shapes.values()], dtype=np.float32)), strict=True))
    varying = {"all": list(shapes), "q": ["q"], "the last": list(shapes)[-1:]}[mapped]

    def gradients(part):
        return jax.grad(loss)({name: stack[0] for name, stack in stacks.items()} | part)

    together = jax.vmap(gradients)({name: stacks[name] for name in varying})
    for index in range(3):
        for name, alone in gradients({name: stacks[name][index] for name in varying}).items():
            np.testing.assert_allclose(together[name][index], alone, rtol=1e-5, atol=1e-5, err_msg=name)


def test_gradients_under_shard_map():
    q, k, v = small()
    (bias,) = arrays_of(normal((5, 5), dtype=np.float32, seed=1))
    mesh = jax.sharding.Mesh([jax_device("cpu")], ("batch",))
    split, whole = jax.sharding.PartitionSpec("batch"), jax.sharding.PartitionSpec()
    sharded = jax.shard_map(
        lambda q, k, v, bias: causal(q, k, v, bias=bias), mesh=mesh, in_specs=(split,) * 3 + (whole,), out_specs=split
    )
    dq, dbias = jax.grad(lambda *arrays: sharded(*arrays).sum(), (0, 3))(q, k, v, bias)
    assert_accurate({"dq": dq, "dbias": dbias}, q, k, v, np.ones(q.shape), causal=True, bias=np.asarray(bias))


def test_a_loss_on_lse_alone():
    q, k, v = small()
    dq = jax.grad(lambda q: cuflash.attention(q, k, v, return_lse=True)[1].sum())(q)
    assert_accurate({"dq": dq}, q, k, v, np.zeros(q.shape), np.ones((1, 2, 5)))


def test_float64():
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        q, k, v, dout = arrays_of(normal(*[(1, 5, 2, 4)] * 4, dtype=np.float64))
        function = functools.partial(cuflash.attention, dropout=0.5, seed=jnp.array(-(2**40)))
        found = results(function, dout, q, k, v)
    assert found["dq"].dtype == np.float64
    assert_accurate(found, q, k, v, dout, dropout=0.5, seed=-(2**40))


def test_host_values_beyond_32_bits_keep_their_meaning():
    q, k, v = small()
    options = {
        "key_range": (-(2**32) + 2, 2**32),
        "dropout": 0.5,
        "seed": 2**63 + 5,
        "mask": np.tri(5, dtype=int) << 32,
    }
    assert_accurate({"out": cuflash.attention(q, k, v, **options)}, q, k, v, **options)


def test_old_and_new_keys_agree():
    old, new = (causal(*small(), dropout=0.5, seed=make(3)) for make in (jax.random.PRNGKey, jax.random.key))
    assert_identical(old, new)


def test_without_jit():
    with jax.disable_jit():
        assert_accurate({"out": causal(*small())}, *small(), causal=True)


def test_traced_lengths_are_clamped_unless_checked(monkeypatch):
    def attend():
        return jax.jit(lambda lengths: cuflash.attention(*small(), kv_lens=lengths))(jnp.array([9]))

    assert_accurate({"out": attend()}, *small())
    monkeypatch.setenv("CUFLASH_CHECK", "1")
    with pytest.raises(Exception, match="kv_lens must lie between 0 and k's length"):
        attend().block_until_ready()


def test_a_second_derivative_is_an_error():
    q, k, v = small()
    first = jax.grad(lambda q: causal(q, k, v).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda q: first(q).sum())(q)


def test_differentiated_slopes_are_refused():
    with pytest.raises(ValueError, match="alibi_slopes gets no gradient"):
        jax.grad(lambda slopes: causal(*small(), alibi_slopes=slopes).sum())(jnp.ones(2))


def test_bad_arguments_are_refused_at_trace_time():
    q, k, v = small()
    with pytest.raises(ValueError, match="same head size"):
        jax.eval_shape(causal, q[..., :2], k, v)
    with pytest.raises(ValueError, match="out= cannot be used with JAX"):
        causal(q, k, v, out=q)
    with pytest.raises(ValueError, match="seed must have one element"):
        causal(q, k, v, dropout=0.5, seed=jax.random.split(jax.random.key(0)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_the_gpu_call_waits_for_slow_work_and_stays_on_the_device():
    q, k, v, _ = arrays_of(inputs())

    @jax.jit
    def slow_then_attend(q, k, v, matrix):
        one = jax.lax.fori_loop(0, 20, lambda _, x: x @ matrix, matrix)[0, 0]
        return causal(q * one.astype(q.dtype), k, v)

    identity = jnp.eye(2048)
    with jax.transfer_guard("disallow"):
        out = slow_then_attend(q, k, v, identity)
    assert_identical(out, causal(q, k, v))
    assert "buffer_python_gpu_callback" in slow_then_attend.lower(q, k, v, identity).as_text()


def two_devices():
    if len(jax.devices("cpu")) < 2:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=2")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
    return jax.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))


def test_a_jax_too_old_for_sharded_arrays_is_named_and_still_has_shard_map(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 7, 1))
    sharding = two_devices()
    (q,) = jax.device_put(normal((2, 11, 2, 4), dtype=np.float32), sharding)
    with pytest.raises(NotImplementedError, match=r"needs JAX 0\.7\.2 or newer"):
        causal(q, q, q)
    mapped = jax.shard_map(causal, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    assert_accurate({"out": jax.jit(mapped)(q, q, q)}, q, q, q, causal=True)


def test_a_jax_that_is_too_old_is_named():
    code = """
import sys, cuflash, jax
sys.modules["jax.experimental.buffer_callback"] = None
cuflash.attention(*jax.numpy.ones((3, 2, 4)))
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "ImportError: cuflash needs JAX 0.6.2 or newer" in ended.stderr


def test_a_jitted_function_may_return_the_gradients_whole():
    q, k, v = small()
    backward = functools.partial(cuflash.attention_backward, q, q, k, v, *cuflash.attention(q, k, v, return_lse=True))
    found = jax.jit(backward)()
    assert isinstance(found, cuflash.Gradients)
    assert_identical(tuple(found), tuple(backward()))
