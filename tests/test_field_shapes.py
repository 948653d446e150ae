"""Shapes and strides that broke other attention libraries."""

import numpy as np
import pytest
from support import accuracy, backends
from support.accuracy import Truth, check
from support.storage import STORAGES, stored
from support.variants import CAUSAL, DOUBLE, FULL, MASKED, ODD, PACKED, SINGLE, variant

import cuflash


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE, MASKED])
@pytest.mark.parametrize(
    ("batch", "q_length", "kv_length", "heads"), [(2, 5, 0, 2), (2, 0, 5, 2), (0, 5, 5, 2), (2, 0, 0, 2), (2, 5, 5, 0)]
)
def test_zero_sizes(backend, variant, batch, q_length, kv_length, heads):
    q, k, v, dout = variant.inputs(q_length, kv_length, batch=(batch,), heads=(heads, 1))
    found = check(backend, q, k, v, dout, **variant.neutral(q, k, sinks=np.ones(heads, np.float32)))
    assert not any(x.any() for name, x in found.items() if name != "lse")


@pytest.mark.parametrize("variant", [MASKED])
@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
def test_a_mask_and_a_bias_with_no_elements(backend, variant, batch, heads):
    q, k, v, dout = variant.inputs(5, 7, batch=(batch,), heads=(heads, 1))
    mask, bias = (np.zeros((batch, heads, 5, 7), dtype) for dtype in (bool, np.float32))
    check(backend, q, k, v, dout, **variant.neutral(q, k, mask=mask, bias=bias))


@pytest.mark.parametrize("variant", [CAUSAL])
@pytest.mark.parametrize(("q_length", "kv_length"), [(5, 0), (0, 5)])
def test_a_shifted_bias_of_16_bits_over_no_scores(backend, variant, q_length, kv_length):
    q, k, v, dout = variant.inputs(q_length, kv_length, batch=(2,))
    bias = stored(np.ones((2, 1, 1, 1), q.dtype), "shifted")
    found = backend.results(q, k, v, dout, **variant.neutral(q, k) | {"bias": bias})
    assert not any(x.any() for name, x in found.items() if name != "lse")


@pytest.mark.parametrize("variant", [MASKED])
def test_a_bias_broadcast_over_an_empty_batch_axis_gets_a_zero_gradient(backend, variant):
    q, k, v, dout = variant.inputs(5, 7, batch=(2, 0))
    bias = np.ones((2, 1, 1, 5, 7), np.float32)
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, bias=bias))
    np.testing.assert_array_equal(found["dbias"], np.zeros_like(bias))


@pytest.mark.parametrize("variant", [PACKED])
def test_empty_packed_sequences(backend, variant):
    q, k, v, dout = variant.inputs(5, 9, batch=())
    edges = {"cu_seqlens_q": np.array([0, 0, 5, 5]), "cu_seqlens_k": np.array([0, 3, 7, 9])}
    found = check(backend, q, k, v, dout, **variant.neutral(q, k, **edges))
    for name in ("dk", "dv"):
        assert found[name].any((1, 2)).tolist() == [False] * 3 + [True] * 4 + [False] * 2


@pytest.mark.parametrize("variant", [PACKED])
def test_no_packed_sequences(backend, variant):
    q, k, v, dout = variant.inputs(5, 5, batch=())
    edges = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.array([0]))
    found = check(backend, q, k, v, dout, **variant.neutral(q, k, **edges))
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE])
@pytest.mark.parametrize(("storage", "shift"), [*((name, 1) for name in STORAGES), ("shifted", 2), ("shifted", 3)])
def test_any_strides_and_alignment(backend, variant, storage, shift):
    arrays = variant.inputs(37, 70, batch=(2,), heads=(2, 2))
    q, k, v, dout = (stored(x, storage, shift) for x in arrays)
    out, lse = (stored(x, storage, shift) for x in backend.attention(q, k, v, causal=True, return_lse=True))
    dq, dk, dv = backend.attention_backward(dout, q, k, v, out, lse, causal=True)
    Truth(*arrays, causal=True).check({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE])
@pytest.mark.parametrize("storage", STORAGES)
def test_out_with_any_strides_leaves_its_gaps_alone(backend, variant, storage):
    q, k, v, dout = variant.inputs(37, 70, batch=(2,), heads=(2, 2))
    out = stored(np.zeros_like(dout), storage)
    out.flags.writeable = True
    Truth(q, k, v, causal=True).check({"out": backend.attention(q, k, v, causal=True, out=out)})
    out[...] = np.array(-1, f"i{out.itemsize}").view(out.dtype)
    assert (out.base == 0xFF).all()


@pytest.mark.parametrize("variant", [CAUSAL, SINGLE])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_strides_of_zero(backend, variant, axes):
    first = tuple(slice(1 if axis in axes else None) for axis in range(4))
    q, k, v, dout = variant.inputs(37, 70, batch=(2,), heads=(2, 2))
    k, dout = (np.broadcast_to(x[first], x.shape) for x in (k, dout))
    check(backend, q, k, v, dout, normal=False, causal=True)


@pytest.mark.parametrize(
    ("variant", "heads"),
    [(ODD, (13, 1)), (CAUSAL, (12, 2)), (CAUSAL, (7, 1)), (FULL, (16, 1)), (variant("float16", 72, "causal"), (2, 2))],
    ids=str,
)
def test_odd_head_counts_and_sizes(backend, variant, heads):
    q, k, v, dout = variant.inputs(50, 90, heads=heads)
    options = variant.neutral(q, k)
    Truth(q, k, v, dout, scale=variant.head_size**-0.5, **options).check(backend.results(q, k, v, dout, **options))


@pytest.mark.parametrize("variant", [CAUSAL, DOUBLE, PACKED])
@pytest.mark.parametrize("many", ["sequences", "heads"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(backend, variant, many):
    if backend.emulated:
        pytest.skip("65,536 tiles take the emulator too long")
    period, repeats, packed = 67, 980, "packed" in variant
    count, heads = (period, 1) if many == "sequences" else (1, period)
    arrays = variant.inputs(4, 4, batch=(count,), heads=(heads, heads))
    axis = 0 if many == "sequences" else 2
    q, k, v, dout = (np.concatenate([x] * repeats, axis) for x in arrays)
    shape, given = q.shape[:-1], {}
    if packed:
        q, k, v, dout = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v, dout))
        given = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.arange(0, len(q) + 1, 4, dtype=np.int32))
    found = backend.results(q, k, v, dout, **variant.neutral(q, k, **given))

    first = {}
    for name in ("out", "dq", "dk", "dv"):
        first[name], *others = np.split(found[name].reshape(*shape, -1), repeats, axis)
        assert all(other.tobytes() == first[name].tobytes() for other in others), name
    Truth(*arrays, causal="causal" in variant).check(first)


def gpu_families(variant):
    return [one.family for one in backends.available() if isinstance(one, backends.CuPyBackend) and one.runs(variant)]


@pytest.fixture
def cupy():
    """Skips unless much of the card is free, and gives the memory back."""
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
def test_offsets_past_32_bits(cupy):
    """One test, so that parallel workers never hold these gigabytes at once."""
    for axis in range(3):
        strides_of_a_gibi(cupy, CAUSAL, axis)
        strides_of_a_gibi(cupy, SINGLE, axis)
    cupy.get_default_memory_pool().free_all_blocks()
    more_than_two_gibi_elements(cupy, CAUSAL)


def strides_of_a_gibi(cupy, variant, axis):
    arrays = variant.inputs(3, 3, batch=(3,), heads=(3, 3))
    itemsize, room, views = arrays[0].itemsize, 1 << 16, []
    memory = cupy.cuda.alloc((2**31 + 4 * room) * itemsize)
    for index, x in enumerate(arrays):
        strides = [2**30 * itemsize if one == axis else stride for one, stride in enumerate(x.strides)]
        bits = cupy.ndarray(x.shape, f"u{itemsize}", memory + index * room * itemsize, tuple(strides))
        bits[...] = cupy.asarray(x.view(bits.dtype))
        views.append(bits.view(x.dtype))
    for family in gpu_families(variant):
        found = accuracy.results(cuflash.attention, cuflash.attention_backward, *views, causal=True, backend=family)
        Truth(*arrays, causal=True).check({name: backends.to_numpy(x) for name, x in found.items()})


def more_than_two_gibi_elements(cupy, variant):
    q, k, v, _ = variant.inputs(256, 16, heads=(16, 1))
    truth, count, arrays = Truth(q, k, v, q, causal=True, q_offset=0), 2**31 // q.size + 2, []
    for x in (q, k, v):
        bits = cupy.empty((count, *x.shape[1:]), np.uint16)
        bits[...] = cupy.asarray(x.view(np.uint16))
        arrays.append(bits.view(x.dtype))
    for family in gpu_families(variant):
        options = {"causal": True, "q_offset": 0, "backend": family}
        found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, arrays[0], **options)
        for sequence in (0, count // 2, count - 1):
            truth.check({name: backends.to_numpy(x[sequence : sequence + 1]) for name, x in found.items()})
        del found
