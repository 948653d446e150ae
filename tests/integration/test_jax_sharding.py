"""JAX arrays that are sharded over several CPU devices."""

import functools
import re

import numpy as np
import pytest
from support.frameworks import DEVICES, assert_accurate, convert, inputs, normal

import cuflash

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
BOTH = P("data", None, "model")
pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 7, 2), reason="needs JAX 0.7.2")


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    devices = jax.devices("cpu")
    if len(devices) < 4:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=4")
    kinds = (getattr(jax.sharding.AxisType, request.param),) * 2
    with jax.default_device(devices[0]):
        yield jax.sharding.Mesh(np.reshape(devices[:4], (2, 2)), ("data", "model"), axis_types=kinds)


def floats(*shapes):
    return normal(*shapes, dtype=np.float32)


def placed(mesh, arrays, specs):
    return [jax.device_put(array, jax.NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)]


def run(mesh, function, arrays, specs, reference=None):
    """Compares with one device, and returns the results and the compiled program's collectives."""
    expected = jax.jit(reference or function)(*arrays)
    given = placed(mesh, arrays, specs)
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*given).compile()
        found = program(*given)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, expected)
    collectives = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return found, set(re.findall(collectives, program.as_text()))


def with_gradients(function):
    def step(*arrays):
        results, pullback = jax.vjp(function, *arrays)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return step


@pytest.mark.parametrize(
    ("shape", "kv_shape", "spec", "options"),
    [
        ((4, 6, 4, 8), (4, 6, 2, 8), BOTH, {"causal": True, "kv_lens": [6, 1, 3, 5], "alibi_slopes": [1, 2, 3, 4]}),
        ((4, 4, 6, 8), (4, 2, 7, 8), P("model", "data"), {"layout": "bhsd", "dropout": 0.5, "seed": 2**63 + 9}),
        ((4, 3, 6, 2, 8), (4, 3, 6, 2, 8), P(("data", "model")), {"dropout": 0.5, "seed": 1, "mask": np.tri(6) > 0}),
        ((6, 4, 8), (6, 2, 8), P(None, "model"), {"cu_seqlens_q": [0, 2, 6], "dropout": 0.5, "seed": 1}),
    ],
    ids=["bshd", "bhsd", "two batch axes", "packed"],
)
def test_shards_of_batch_and_heads_are_computed_where_they_lie(mesh, shape, kv_shape, spec, options):
    function = with_gradients(functools.partial(cuflash.attention, return_lse=True, **options))
    ((out, _), gradients), collectives = run(mesh, function, floats(shape, kv_shape, kv_shape), [spec] * 3)
    assert collectives == set()
    for result in (out, *gradients):
        assert result.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), len(shape))


def test_the_gradients_of_what_devices_share_are_summed(mesh):
    function = with_gradients(lambda q, k, v, bias, sinks: cuflash.attention(q, k, v, bias=bias, sinks=sinks))
    arrays = floats((2, 6, 4, 8), (2, 6, 1, 8), (2, 6, 1, 8), (6, 6), (4,))
    _, collectives = run(mesh, function, arrays, [BOTH, P("data"), P("data"), P(), P("model")])
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize(
    "specs",
    [
        [P(None, "data")] * 3,
        [P(None, None, ("data", "model")), P(), P()],
        [P("data"), P("model"), P(None, None, None, "data")],
    ],
    ids=["sequence", "more devices than KV heads", "all different"],
)
def test_any_other_sharding_gives_the_right_result(mesh, specs):
    function = with_gradients(functools.partial(cuflash.attention, causal=True))
    run(mesh, function, floats((2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)), specs)


def test_an_axis_with_more_devices_than_kv_heads_or_sequences(mesh):
    line = jax.sharding.Mesh(mesh.devices.ravel(), ("all",), axis_types=mesh.axis_types[:1])
    arrays, heads = floats((2, 6, 8, 8), (2, 6, 2, 8), (2, 6, 2, 8)), P(None, None, "all")
    run(line, with_gradients(cuflash.attention), arrays, [heads, P(), P()])
    if not mesh.explicit_axes:
        halved = with_gradients(lambda *arrays: cuflash.attention(*(x[:2] for x in arrays)))
        run(line, halved, floats(*[(4, 6, 2, 8)] * 3), [P("all")] * 3)


def test_arrays_that_are_on_no_mesh_in_a_program_that_is(mesh):
    arrays = floats(*[(2, 6, 2, 8)] * 3)
    with jax.set_mesh(mesh):
        out = jax.jit(cuflash.attention)(*arrays)
    assert_accurate({"out": out}, *arrays)


@pytest.mark.parametrize("device", DEVICES)
def test_the_callback_for_shards_on_a_single_device(device, monkeypatch):
    """All that one card can show of the way on several."""
    monkeypatch.setattr("cuflash._arrays._xla._device_count", lambda context: 2)
    q, k, v, dout = convert(f"jax-{device}", tuple(inputs(length=77)))
    out, pullback = jax.vjp(functools.partial(cuflash.attention, causal=True), q, k, v)
    assert_accurate(dict(zip(("dq", "dk", "dv"), pullback(dout), strict=True), out=out), q, k, v, dout, causal=True)


def test_a_sharded_call_outside_jit_and_outside_a_mesh_context(mesh):
    arrays = floats(*[(2, 6, 2, 8)] * 3)
    out = cuflash.attention(*placed(mesh, arrays, [BOTH] * 3), causal=True)
    assert out.sharding.shard_shape(out.shape) == (1, 6, 1, 8)
    np.testing.assert_allclose(out, cuflash.attention(*map(jnp.asarray, arrays), causal=True), atol=1e-6)


def two_blocks(q, k, v):
    parts = [cuflash.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(2), slice(2, None))]
    return cuflash.merge(*zip(*parts, strict=True))[0]


def layers(q, k, v):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(two_blocks)(x, k, v), None), q, length=2)[0]


@pytest.mark.parametrize(
    "function", [layers, jax.vmap(lambda *arrays: two_blocks(*(x[None] for x in arrays))[0])], ids=["scan", "vmap"]
)
def test_merge_and_transforms_stay_sharded(mesh, function):
    assert run(mesh, with_gradients(function), floats(*[(2, 6, 2, 8)] * 3), [BOTH] * 3)[1] == set()


def generate(k_cache, v_cache, q, k, v, start, table=None):
    caches = cuflash.append(k_cache, v_cache, k, v, start, block_table=table)
    return *caches, cuflash.decode(q, *caches, start + 1, block_table=table)


def generation_arrays():
    return [*floats((4, 5, 2, 8), (4, 5, 2, 8), (4, 1, 4, 8), (4, 1, 2, 8), (4, 1, 2, 8)), np.int32([0, 4, 2, 3])]


def test_a_sharded_cache_is_updated_in_place(mesh):
    specs = [BOTH] * 5 + [P("data")]
    assert run(mesh, generate, generation_arrays(), specs)[1] == set()

    def addresses(caches):
        return [shard.data.unsafe_buffer_pointer() for cache in caches[:2] for shard in cache.addressable_shards]

    given = [jnp.copy(array) for array in placed(mesh, generation_arrays(), specs)]
    before, program = addresses(given), jax.jit(generate, donate_argnums=(0, 1)).lower(*given).compile()
    assert not re.search(r"= f32\[2,5,1,8\]\S* copy\(", program.as_text())
    assert addresses(program(*given)) == before


def test_a_paged_cache_is_split_by_heads_and_every_copy_of_it_gets_every_sequence(mesh):
    arrays, heads = [*generation_arrays(), np.int32([[2], [0], [3], [1]])], P(None, None, "model")
    assert run(mesh, generate, arrays, [heads] * 5 + [P()] * 2)[1] == set()
    (k_cache, *_), _ = run(mesh, generate, arrays, [heads] * 2 + [BOTH] * 3 + [P("data")] * 2)
    for shard in k_cache.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(k_cache)[shard.index])


@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all axes", "one axis"])
def test_shard_map(mesh, manual):
    spec = BOTH if "model" in manual else P("data")
    mapped = functools.partial(jax.shard_map, mesh=mesh, out_specs=spec, axis_names=manual)
    arrays = floats(*[(2, 6, 2, 8)] * 3)
    run(mesh, with_gradients(mapped(layers, in_specs=spec)), arrays, [BOTH] * 3, with_gradients(layers))
    specs = (spec,) * 5 + (P("data"),)
    run(mesh, mapped(generate, in_specs=specs), generation_arrays(), [BOTH] * 5 + [P("data")], generate)
