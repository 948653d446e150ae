"""Caches, lengths and tables of the kinds that have broken other attention libraries."""

import mmap

import numpy as np
import pytest
from support import backends
from support.backends import unchecked
from support.cache_cases import CacheCase
from support.cache_truth import assert_appended, assert_decoded, check_append, check_decode
from support.storage import STORAGES, stored
from support.variants import ALL_PAGED, DENSE_CACHE, MIXED, ODD_CACHE, PAGED, SINGLE_CACHE, SLIDING, dtype_named

import cuflash

WILD = {np.int32: [-1, -(2**31), 2**31 - 1, 10**6], np.int64: [-(2**63), 2**63 - 1, 2**32, 2**32 + 1]}


@pytest.mark.parametrize("variant", [DENSE_CACHE, PAGED, ALL_PAGED])
@pytest.mark.parametrize("dtype", WILD)
def test_wild_lengths_are_clamped(backend, variant, dtype):
    case, wild = CacheCase(variant, (2,) * 4, (40,) * 4), np.array(WILD[dtype], dtype)
    q, k_cache, v_cache, _, options = case.decode(unused=1)
    check_decode(unchecked(backend), q, k_cache, v_cache, wild, normal=False, **options)
    *arrays, _, options = case.append()
    check_append(unchecked(backend), *arrays, wild, **options)


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize(("dtype", "count", "page_size"), [(np.int32, 1, 4), (np.int64, 1, 64), (np.int64, 150, 16)])
def test_a_page_number_outside_the_pool_names_no_page(backend, variant, dtype, count, page_size):
    case = CacheCase(variant, (count,) * 3, (400, 300, 150), kv_heads=1, page_size=page_size)
    for check, (*arrays, options) in ((check_decode, case.decode()), (check_append, case.append())):
        table = options["block_table"] = options["block_table"].astype(dtype)
        pool = arrays[1].shape[0]
        table[0, ::2] = np.resize(np.array([*WILD[dtype], pool, -1], dtype), len(table[0, ::2]))
        table[2] = pool
        check(backend, *arrays, **options)


@pytest.mark.parametrize("variant", [DENSE_CACHE, PAGED])
def test_rows_that_do_not_fit_are_dropped(backend, variant):
    *arrays, _, options = CacheCase(variant, (5,) * 3, (32,) * 3).append()
    if "paged" in variant:
        options["block_table"] = np.ascontiguousarray(options["block_table"][:, :2])
    capacity = 32 if "paged" in variant else arrays[0].shape[1]
    check_append(backend, *arrays, np.array([capacity, capacity - 2, capacity + 1]), **options)


@pytest.mark.parametrize("variant", [MIXED])
def test_wild_offsets_stay_inside_the_arrays(backend, variant):
    case, backend = CacheCase(variant, (3, 3, 3), (40, 50, 60)), unchecked(backend)
    q, *arrays, options = case.decode()
    *caches, k, v, start, append_options = case.append()
    q, k, v = (np.nan_to_num(x.astype(np.float32)).astype(x.dtype) for x in (q, k, v))
    for offsets in ([-5, 2, 6, 2**40], [2, 3, 3, 8]):
        check_decode(backend, q, *arrays, **options | {"cu_seqlens_q": np.array(offsets)})
        check_append(backend, *caches, k, v, start, **append_options | {"cu_seqlens": np.array(offsets)})
    # Offsets that decrease have no right result. The emulator reports a stray access.
    for offsets in ([9, 0, 11, 1], [0, 11, 0, 11]):
        assert backend.decode(q, *arrays, **options | {"cu_seqlens_q": np.array(offsets)}).shape == q.shape
        backend.append(*caches, k, v, start, **append_options | {"cu_seqlens": np.array(offsets)})


@pytest.mark.parametrize("variant", [ODD_CACHE, ALL_PAGED])
def test_rotary_positions_are_clamped_to_the_table(backend, variant):
    case = CacheCase(variant, (4, 4), (40, 12), kv_heads=1, group=13)
    for check, (*arrays, options) in ((check_decode, case.decode()), (check_append, case.append())):
        options["rotary"] = tuple(table[:10] for table in options["rotary"])
        if "positions" in variant:
            options["positions"] = np.resize([*WILD[np.int64], -1, 10, 3], options["positions"].shape)
        check(unchecked(backend), *arrays, **options)


@pytest.mark.parametrize("variant", [PAGED])
def test_zero_sizes(backend, variant):
    for batch, count, pool, page_size, width in ((0, 1, 3, 4, 2), (2, 0, 3, 4, 2), (2, 1, 0, 4, 2), (2, 1, 3, 4, 0)):
        q, k, v, _ = variant.inputs(count, count, batch=(batch,), heads=(4, 1))
        caches = variant.inputs(1, page_size, batch=(pool,))[1:3]
        table, start = np.arange(batch * width).reshape(batch, width), np.zeros(batch, np.int32)
        check_append(backend, *caches, k, v, start, block_table=table)
        check_decode(backend, q, *caches, start + min(count, width), block_table=table)


@pytest.mark.parametrize("variant", [DENSE_CACHE])
def test_no_capacity_and_no_heads(backend, variant):
    for capacity, heads in ((0, (4, 1)), (5, (0, 1)), (5, (0, 0))):
        q, k_cache, v_cache, _ = variant.inputs(1, capacity, batch=(2,), heads=heads)
        out, lse = backend.decode(q, k_cache, v_cache, return_lse=True)
        assert (out.shape, lse.shape) == (q.shape, (2, heads[0], 1))
        assert not out.any()
        assert (lse == -np.inf).all()
        backend.append(k_cache, v_cache, *variant.inputs(1, 1, batch=(2,), heads=heads)[1:3], 0)


@pytest.mark.parametrize("variant", [PAGED])
def test_strides_of_q_k_and_v(backend, variant):
    for storage in STORAGES:
        case = CacheCase(variant, (2, 2), (70, 3), token_storage=storage)
        for check, (*arrays, options) in ((check_decode, case.decode()), (check_append, case.append())):
            options["block_table"] = stored(options["block_table"], storage)
            check(backend, *arrays, **options)


@pytest.mark.parametrize("variant", [PAGED, SINGLE_CACHE])
@pytest.mark.parametrize("num_splits", [1, 3])
def test_extreme_scores(backend, variant, num_splits):
    dtype = dtype_named(variant.dtype)
    _, k, v, _ = variant.inputs(1, 200)
    # Far below 0, so that a zero-filled key or a maximum that starts above -inf would win; and far above it.
    for q_value, k_value in ((32, -64), (2, -1), (30_000, 30_000)):
        q = np.full((1, 1, 4, variant.head_size), q_value, dtype)
        arrays = q, np.full_like(k, k_value), v
        for length in (1, 2, 200):
            out = backend.decode(*arrays, np.array([length]), block_table=np.array([[0]]), num_splits=num_splits)
            mean = v[:, :length].astype(np.float64).mean(1, keepdims=True)
            np.testing.assert_allclose(out.astype(np.float64), np.broadcast_to(mean, out.shape), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("variant", [DENSE_CACHE])
def test_one_huge_key_gives_its_value(backend, variant):
    x = np.full((1, 1, 1, variant.head_size), 133120, dtype_named(variant.dtype))
    assert backend.decode(x, x, x).tobytes() == x.tobytes()


@pytest.mark.parametrize("variant", [ALL_PAGED])
def test_softcap_saturates_and_a_scale_of_zero_weighs_evenly(backend, variant):
    *arrays, options = CacheCase(variant, (1, 3), (150, 20)).decode()
    for scale in (600.0, 0.0):
        check_decode(backend, *arrays, normal=False, **options | {"softcap": 50.0, "scale": scale})


@pytest.mark.parametrize("variant", [SLIDING])
def test_conventions(backend, variant):
    """With q = 0, lse counts the visible keys."""
    for count, length, left, counted in ((2, 5, 2**63 - 1, [4, 5]), (5, 2, 9, [0, 0, 0, 1, 2]), (3, 8, 3, [4, 4, 4])):
        q, *arrays, options = CacheCase(variant, (count,), (length,)).decode(unused=0)
        _, lse = backend.decode(np.zeros_like(q), *arrays, return_lse=True, **options | {"window": (left, 0)})
        np.testing.assert_allclose(np.exp(lse), np.broadcast_to(counted, lse.shape), rtol=1e-5)


@pytest.mark.parametrize("variant", [PAGED])
@pytest.mark.parametrize("axis", ["sequences", "heads"])
def test_more_sequences_or_heads_than_a_grid_axis_holds(backend, variant, axis):
    # An emulated grid has no such axis, and 65,536 blocks take it minutes.
    many = 300 if backend.emulated else 65_540
    sequences, heads = (many, 1) if axis == "sequences" else (1, many)
    few = variant.inputs(4, 4, batch=(1,), heads=(1, 1))[:3]
    q, k, v = (np.tile(x, (sequences, 1, heads, 1)) for x in few)
    caches, table = np.zeros((2, *k.shape), k.dtype), np.arange(sequences)[::-1, None].copy()
    backend.append(*caches, k, v, 0, block_table=table)
    assert caches.tobytes() == k.tobytes() + v.tobytes()
    out, lse = backend.decode(q[:, 3:], *caches, np.full(sequences, 4), block_table=table, return_lse=True)
    assert_decoded(out[-1:, :, -1:], lse[-1:, -1:], few[0][:, 3:], *few[1:])
    assert (out.view(np.uint16) == out[:1, :, :1].view(np.uint16)).all()
    merged, _ = backend.merge([out, out], [lse, lse])
    assert merged.tobytes() == out.tobytes()


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_a_cache_with_a_stride_of_a_gibi_elements(library):
    xp = pytest.importorskip(library)
    q, k, v, _ = PAGED.inputs(1, 3, batch=(3,), heads=(3, 3))
    size, room = 2 * (2**31 + 2**16), 2**16
    memory = xp.cuda.alloc(size) if library == "cupy" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    to_device, to_host = (backends.to_cupy, backends.to_numpy) if library == "cupy" else (np.asarray, np.array)
    families = {one.family for one in backends.available() if one.on_gpu} if library == "cupy" else {"cpu"}
    for axis, family in ((axis, family) for axis in range(3) for family in sorted(families)):
        strides = tuple(2**31 if one == axis else stride for one, stride in enumerate(k.strides))
        places = [(memory + offset,) if library == "cupy" else (memory, offset) for offset in (0, room)]
        bits = [xp.ndarray(k.shape, np.uint16, *place, strides) for place in places]
        for cache, values in zip(bits, (k, v), strict=True):
            cache[...] = to_device(values.view(np.uint16))
        caches, new = [cache.view(k.dtype) for cache in bits], PAGED.inputs(1, 1, batch=(3,), heads=(3, 3), seed=1)[1:3]
        options = {"block_table": [[2], [0], [1]]}
        cuflash.append(*caches, *map(to_device, new), [2, 1, 2], backend=family, **options)
        after = list(map(to_host, caches))
        assert_appended(*after, k, v, *new, [2, 1, 2], **options)
        found = cuflash.decode(to_device(q), *caches, [3, 2, 3], return_lse=True, backend=family, **options)
        assert_decoded(*map(to_host, found), q, *after, [3, 2, 3], **options)
        prompt, options["causal"] = PAGED.inputs(40, 3, batch=(3,), heads=(3, 3))[0], False
        found = cuflash.decode(to_device(prompt), *caches, [3, 2, 3], return_lse=True, backend=family, **options)
        assert_decoded(*map(to_host, found), prompt, *after, [3, 2, 3], **options)
