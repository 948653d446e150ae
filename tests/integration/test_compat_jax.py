"""The stand-ins for JAX's attention and Flax's, against their own."""

import inspect

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp

from cuflash.compat.jax import attention_fn, dot_product_attention

RNG = np.random.default_rng(0)
LENGTHS = {"query_seq_lengths": np.int32([7, 3]), "key_value_seq_lengths": np.int32([4, 11])}
CASES = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.7},
    "symmetric-window": {"local_window_size": 2},
    "window": {"local_window_size": (3, 1)},
    "causal-window": {"local_window_size": 2, "is_causal": True},
    "lengths": {**LENGTHS, "is_causal": True},
    "mask-per-head": {"mask": (RNG.random((4, 7, 11)) < 0.5) | np.eye(7, 11, dtype=bool)},
    "bias": {"bias": RNG.standard_normal((2, 1, 7, 11), np.float32)},
    "residual": {"return_residual": True, "is_causal": True},
}
# An older JAX's own function ignores a window that comes with no other mask, and may have no residual.
NEEDS_0_8_2 = pytest.mark.skipif(jax.__version_info__ < (0, 8, 2), reason="needs JAX 0.8.2 to compare with")
MARKS = dict.fromkeys(("symmetric-window", "window", "residual"), NEEDS_0_8_2)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def device(request):
    try:
        chosen = jax.devices(getattr(request, "param", "cpu"))[0]
    except RuntimeError:
        pytest.skip("needs a build of JAX with CUDA")
    with jax.default_device(chosen):
        yield


def normal(*shapes):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_same(ours, theirs, *arrays):
    """Compares results and gradients under `jit`."""

    def results(function):
        def loss(*arrays):
            out = function(*arrays)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

        return jax.tree.leaves(jax.jit(jax.grad(loss, tuple(range(len(arrays))), has_aux=True))(*arrays))

    for found, expected in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=3e-5, strict=True)


def parameters(function):
    return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]


@NEEDS_0_8_2
def test_the_signature_is_jaxs():
    assert parameters(dot_product_attention) == parameters(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *(pytest.param(name, "cpu", marks=MARKS.get(name, ())) for name in CASES),
        pytest.param("lengths", "gpu", marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_results_and_gradients(name, device):
    assert_same(
        lambda *arrays: dot_product_attention(*arrays, **CASES[name]),
        lambda *arrays: jax.nn.dot_product_attention(*arrays, **CASES[name]),
        *normal((2, 7, 4, 16), (2, 11, 2, 16), (2, 11, 2, 16)),
    )


@NEEDS_0_8_2
def test_no_batch_axis_and_a_learned_bias(device):
    assert_same(
        lambda *arrays: dot_product_attention(*arrays, return_residual=True),
        lambda *arrays: jax.nn.dot_product_attention(*arrays, return_residual=True),
        *normal(*[(7, 4, 16)] * 3, (7, 7)),
    )


@pytest.mark.parametrize("options", [{"implementation": "cudnn"}, {"mask": np.ones((7, 7))}])
def test_refusals(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dot_product_attention(*normal(*[(7, 4, 16)] * 3), **options)


@pytest.fixture
def linen():
    return pytest.importorskip("flax.linen")


def test_the_signature_is_flaxs(linen):
    from flax import nnx

    expected = parameters(linen.dot_product_attention)
    assert parameters(attention_fn)[: len(expected)] == expected
    assert inspect.signature(nnx.dot_product_attention).parameters.keys() <= {x[0] for x in parameters(attention_fn)}


@pytest.mark.parametrize(
    ("batch", "device"),
    [((), "cpu"), ((2, 3), "cpu"), pytest.param((2,), "gpu", marks=pytest.mark.gpu)],
    indirect=["device"],
)
def test_a_linen_layer_with_a_mask(linen, batch, device):
    (x,) = normal((*batch, 9, 32))
    mask = linen.make_causal_mask(x[..., 0])
    theirs, ours = linen.MultiHeadAttention(2), linen.MultiHeadAttention(2, attention_fn=attention_fn)
    shapes, tree = jax.tree.flatten(jax.eval_shape(theirs.init, jax.random.key(0), x))
    weights = tree.unflatten([0.2 * array for array in normal(*(leaf.shape for leaf in shapes))])
    assert_same(
        lambda *given: ours.apply(*given, mask=mask), lambda *given: theirs.apply(*given, mask=mask), weights, x
    )


def test_an_nnx_layer(linen, device):
    from flax import nnx

    theirs, ours = (
        nnx.MultiHeadAttention(2, 32, decode=False, attention_fn=function, rngs=nnx.Rngs(0))
        for function in (nnx.dot_product_attention, attention_fn)
    )
    options = {"mask": jnp.arange(9) != 4, "is_causal": True}
    assert_same(lambda x: ours(x, **options), lambda x: theirs(x, **options), *normal((2, 9, 32)))


def test_dtypes_are_promoted():
    q, k, v = normal(*[(1, 5, 2, 16)] * 3)
    assert attention_fn(q.astype(jnp.bfloat16), k, v).dtype == jnp.float32
    assert attention_fn(q, k, v, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert attention_fn(*(x.astype(jnp.bfloat16) for x in (q, k, v))).dtype == jnp.bfloat16


def test_dropout_follows_the_key(device):
    q, v = np.zeros((64, 1, 64), np.float32), np.eye(64, dtype=np.float32)[:, None]
    options = {"dropout_rate": 0.25, "broadcast_dropout": False}
    first, again, other = (attention_fn(q, q, v, dropout_rng=jax.random.key(seed), **options) for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (attention_fn(q, q, v, dropout_rate=0.25, deterministic=True) > 0).all()


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"dropout_rate": 0.1, "deterministic": False}, {}, "broadcast_dropout"),
        ({}, {"sow_weights": True}, "sow_weights"),
        ({"qk_attn_weights_einsum_cls": lambda: jnp.einsum}, {}, "qk_attn_weights_einsum"),
    ],
)
def test_flaxs_refusals(linen, fields, options, named):
    layer, key = linen.MultiHeadAttention(2, attention_fn=attention_fn, **fields), jax.random.key(0)
    with pytest.raises(ValueError, match=named):
        jax.eval_shape(lambda x: layer.init(key, x, **options), *normal((2, 9, 32)))
