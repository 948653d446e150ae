"""`decode`, `append` and `merge` with each framework's arrays."""

import re
from types import SimpleNamespace

import emulator
import numpy as np
import pytest
from support.cache_cases import CacheCase
from support.cache_truth import FP8, assert_appended, assert_decoded, assert_merged, merged
from support.frameworks import (
    DEVICES,
    EVERYWHERE,
    ON_GPU,
    Foreign,
    assert_identical,
    convert,
    jax_device,
    normal,
    to_numpy,
    torch_device,
)
from support.variants import ALL_PAGED, FP8_CACHE, PAGED

import cuflash

STEP = CacheCase(PAGED, (2, 2), (70, 19))


def moved(kind, arrays, options):
    """Fresh copies, so that the originals stay as they are."""
    arrays = tuple(x.copy() if isinstance(x, np.ndarray) else x for x in arrays)
    return convert(kind, arrays), {name: convert(kind, value) for name, value in options.items()}


def check_both(kind, case, change=lambda x: x, drop=(), **extra):
    *arrays, options = case.append()
    arrays[:2], options = map(change, arrays[:2]), {name: x for name, x in options.items() if name not in drop}
    given, given_options = moved(kind, arrays, options)
    caches = cuflash.append(*given, **given_options, **extra)
    assert_appended(*map(to_numpy, caches), *arrays, **options)
    assert_identical(given[4], np.asarray(arrays[4]).astype(to_numpy(given[4]).dtype))
    if kind.startswith("jax"):
        assert_identical(given[0], arrays[0])
    else:
        assert caches[0] is given[0]
        assert caches[1] is given[1]

    *arrays, options = case.decode()
    arrays[1:3], options = map(change, arrays[1:3]), {name: x for name, x in options.items() if name not in drop}
    given, given_options = moved(kind, arrays, options)
    for _ in range(2):  # The second call is a remembered one.
        found = cuflash.decode(*given, return_lse=True, **given_options, **extra)
        assert isinstance(given[0], Foreign) or type(found[0]) is type(given[0])
        assert_decoded(*map(to_numpy, found), *arrays, normal=not drop, **options)


@pytest.mark.parametrize("kind", EVERYWHERE)
@pytest.mark.parametrize("on_host", [False, True], ids=["arrays", "lists"])
def test_append_and_decode(kind, on_host):
    check_both(kind, STEP.but(on_host=on_host))
    check_both(kind, CacheCase(ALL_PAGED, (1, 5), (70, 19), layout="bhsd", on_host=on_host))


@pytest.mark.parametrize("kind", [kind for kind in EVERYWHERE if "cupy" not in str(kind)])
def test_a_float8_cache_needs_no_scales(kind):
    for drop in ((), ("k_scale",), ("k_scale", "v_scale")):
        check_both(kind, STEP.but(variant=FP8_CACHE), lambda cache: cache.view(FP8), drop)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["numpy", "torch-cpu", "jax-cpu", *ON_GPU])
def test_a_named_backend_on_the_other_device(kind):
    check_both(kind, STEP, backend="cpu" if kind in ON_GPU else "portable")


@pytest.mark.skipif(not emulator.available(), reason="needs g++, and beside a GPU CUFLASH_EMULATOR=1")
@pytest.mark.parametrize("on_host", [False, True], ids=["arrays", "lists"])
def test_prepared_calls_hand_kernels_their_arrays_and_the_default_scale(on_host):
    case = STEP.but(variant=FP8_CACHE, on_host=on_host)
    *arrays, options = case.append()
    del options["k_scale"]
    assert_appended(*emulator.append(*arrays, **options), *arrays, **options)
    *arrays, options = case.decode()
    del options["v_scale"]
    assert_decoded(*emulator.decode(*arrays, return_lse=True, **options), *arrays, normal=False, **options)


def test_numpy_caches_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr("cuflash._gpu.usable", lambda: True)
    monkeypatch.setattr("cuflash._gpu.device", lambda ordinal: pytest.fail("a GPU was asked for"))
    check_both("numpy", STEP.but(kv_heads=1, group=3))


def parts(shape, rows, dtype=np.float32):
    """Three parts. One row is empty in the first, whose out is NaN there, and another is empty in all."""
    outs, lses = normal(*[shape] * 3, dtype=dtype), normal(*[rows] * 3, dtype=np.float32, seed=1)
    outs[0].reshape(-1, shape[-1])[0], lses[0].flat[0] = np.nan, -np.inf
    for lse in lses:
        lse.flat[-1] = -np.inf
    return tuple(outs), tuple(lses)


@pytest.mark.parametrize("kind", EVERYWHERE)
def test_merge(kind):
    outs, lses = parts((2, 5, 3, 64), (2, 3, 5), np.float16)
    assert_merged(*map(to_numpy, cuflash.merge(convert(kind, outs), list(convert(kind, lses)))), outs, lses)


def merge_gradients(kind, outs, lses, dout, dlse, layout):
    outs, lses, dout, dlse = convert(kind, (outs, lses, dout, dlse))
    if kind.startswith("jax"):
        _, pull_back = pytest.importorskip("jax").vjp(lambda *both: cuflash.merge(*both, layout=layout), outs, lses)
        return [x for group in pull_back((dout, dlse)) for x in group]
    leaves = [x.requires_grad_() for x in outs + lses]
    return pytest.importorskip("torch").autograd.grad(cuflash.merge(outs, lses, layout=layout), leaves, (dout, dlse))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("shape", "rows", "layout"),
    [
        ((2, 3, 2, 4), (2, 2, 3), "bshd"),
        ((1, 2, 3, 4), (1, 2, 3), "bhsd"),
        ((3, 2, 4), (2, 3), "bhsd"),
        ((3, 4), (1, 3), "bshd"),
    ],
)
def test_merge_has_the_gradients_of_finite_differences(framework, device, shape, rows, layout):
    (outs, lses), (dout, dlse) = parts(shape, rows), normal(shape, rows, dtype=np.float32, seed=2)
    lses = tuple(lse + np.float32(1e4) for lse in lses)
    dlse.flat[-1] = np.nan
    found = merge_gradients(f"{framework}-{device}", outs, lses, dout, dlse, layout)

    arrays = [x.astype(np.float64) for x in outs + tuple(lse - np.float32(1e4) for lse in lses)]

    def loss():
        out, lse, _ = merged(arrays[:3], arrays[3:], layout)
        return (out * dout).sum() + (lse * dlse)[np.isfinite(lse)].sum()

    for array, gradient in zip(arrays, found, strict=True):
        expected, base = np.zeros(array.shape), loss()
        for index in np.ndindex(array.shape):
            array[index] += 1e-7
            expected[index] = (loss() - base) / 1e-7
            array[index] -= 1e-7
        np.testing.assert_allclose(to_numpy(gradient), expected, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
class TestTorch:
    @pytest.fixture
    def torch(self, device):
        torch_device(device)
        return pytest.importorskip("torch")

    def test_a_gradient_through_the_cache_is_refused(self, torch, device):
        for function, (*arrays, options), index in (
            (cuflash.decode, STEP.decode(), 0),
            (cuflash.append, STEP.append(), 2),
        ):
            given, options = moved(f"torch-{device}", arrays, options)
            given[index].requires_grad_()
            with pytest.raises(ValueError, match=f"{function.__name__} has no gradient, but [qk] requires one"):
                function(*given, **options)
            with torch.no_grad():
                function(*given, **options)

    def test_autograd_notices_that_a_cache_has_changed(self, torch, device):
        *arrays, options = STEP.append()
        given, options = moved(f"torch-{device}", arrays, options)
        for cache in given[:2]:
            loss = (cache * torch.ones_like(cache, requires_grad=True)).sum()
            cuflash.append(*given, **options)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    def test_an_interleaved_cache_under_inference_mode_and_autocast(self, torch, device):
        q, k, v, _ = convert(f"torch-{device}", tuple(PAGED.inputs(1, 1, batch=(2,), heads=(4, 1))))
        with torch.inference_mode(), torch.autocast(torch_device(device), torch.bfloat16):
            both = torch.zeros((2, 2, 16, 1, 64), dtype=torch.float16, device=q.device)
            table = torch.tensor([[1], [0]])  # on the host, wherever the cache is
            cuflash.append(both[:, 0], both[:, 1], k.float(), v, 0, block_table=table)
            out = cuflash.decode(q.float(), both[:, 0], both[:, 1], 1, block_table=table)
        assert_identical(both[:, 0, :1].flip(0), k)
        assert_identical(out, v.expand(q.shape))

    def test_training_through_merged_blocks_of_keys(self, torch, device):
        q, k, v, dout = convert(f"torch-{device}", tuple(normal(*[(1, 20, 2, 24)] * 4, dtype=np.float64)))
        leaves = [x.requires_grad_() for x in (q, k, v)]
        blocks = [
            cuflash.attention(q, k[:, j : j + 10], v[:, j : j + 10], causal=True, q_offset=-j, return_lse=True)
            for j in (0, 10)
        ]
        found = torch.autograd.grad(cuflash.merge(*zip(*blocks, strict=True))[0], leaves, dout)
        expected = torch.autograd.grad(cuflash.attention(q, k, v, causal=True), leaves, dout)
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
class TestJax:
    @pytest.fixture
    def jax(self, device):
        jax = pytest.importorskip("jax")
        with jax.default_device(jax_device(device)):
            yield jax

    def test_a_wrapped_cache_is_not_written_to(self, jax):
        nnx = pytest.importorskip("flax.nnx")
        caches = [jax.numpy.zeros((1, 8, 1, 16)) for _ in "kv"]
        new = jax.numpy.ones((1, 2, 1, 16))

        def handing_on(array):
            return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)

        for wrap in (nnx.Cache, handing_on):
            with pytest.raises(TypeError, match="k_cache wraps a JAX array"):
                cuflash.append(*map(wrap, [*caches, new, new]), 0)
        assert not np.any(caches)

    def test_a_donated_cache_is_updated_in_place_and_any_other_is_left_alone(self, jax, device):
        *arrays, options = STEP.append()
        given, moved_options = moved(f"jax-{device}", arrays, options)
        # XLA does not take over memory that it shares with NumPy.
        caches = [jax.numpy.copy(cache) for cache in given[:2]]

        def step(k_cache, v_cache):
            return cuflash.append(k_cache, v_cache, *given[2:], **moved_options)

        assert_appended(*map(to_numpy, jax.jit(step)(*caches)), *arrays, **options)
        assert_identical(caches[0].copy(), arrays[0])
        addresses = [cache.unsafe_buffer_pointer() for cache in caches]
        donating = jax.jit(step, donate_argnums=(0, 1))
        program = donating.lower(*caches).compile().as_text()
        assert not re.search(rf"= f16\[{len(caches[0])},\S* copy\(", program)
        caches = donating(*caches)
        assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
        assert_appended(*map(to_numpy, caches), *arrays, **options)

    def test_a_scan_over_tokens_is_causal_attention(self, jax, device):
        q, k, v, _ = PAGED.inputs(6, 6, batch=(2,), heads=(4, 1))
        table = np.array([[3, 0], [1, 2]])

        def step(carry, token):
            *caches, length = carry
            caches = cuflash.append(*caches, token[1][:, None], token[2][:, None], length, block_table=table)
            out, lse = cuflash.decode(token[0][:, None], *caches, length + 1, block_table=table, return_lse=True)
            return (*caches, length + 1), (out[:, 0], lse[..., 0])

        empty = jax.numpy.full((4, 4, 1, 64), np.nan, np.float16)
        _, (out, lse) = jax.lax.scan(step, (empty, empty, 0), tuple(x.swapaxes(0, 1) for x in (q, k, v)))
        assert_decoded(to_numpy(out).swapaxes(0, 1), to_numpy(lse).transpose(1, 2, 0), q, k, v)

    def test_vmap(self, jax, device):
        *arrays, options = STEP.append()
        (k_cache, v_cache, k, v, start), options = moved(f"jax-{device}", arrays, options)

        def step(k, v):
            caches = cuflash.append(k_cache, v_cache, k, v, start, **options)
            out, lse = cuflash.decode(k, *caches, start + 2, return_lse=True, **options)
            return caches[0], cuflash.merge([out, v], [lse, lse])[0], cuflash.merge([out[0], v[0]], [lse[0]] * 2)[0]

        found = jax.vmap(step)(jax.numpy.stack([k, v]), jax.numpy.stack([v, k]))
        for example, pair in enumerate(((k, v), (v, k))):
            for batched, single in zip(found, step(*pair), strict=True):
                assert_identical(batched[example], single)

    def test_a_gradient_through_the_cache_is_refused(self, jax, device):
        q, k, v, _ = convert(f"jax-{device}", tuple(PAGED.inputs(1, 1)))
        with pytest.raises(ValueError, match="decode has no gradient"):
            jax.grad(lambda q: cuflash.decode(q, k, v).sum())(q)
        with pytest.raises(ValueError, match="append has no gradient"):
            jax.grad(lambda q: cuflash.append(k, v, q, q, 0)[0].sum())(q)
        with pytest.raises(ValueError, match="out= cannot be used with JAX"):
            cuflash.decode(q, k, v, out=q)
