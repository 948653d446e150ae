"""Bad arguments get an error that names the cause, and untidy ones work like the clean ones."""

import importlib
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.frameworks import convert, normal

import cuflash


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


Q, K = zeros(2, 5, 4, 8), zeros(2, 7, 2, 8)
PACKED = {"q": zeros(9, 2, 8), "k": zeros(9, 2, 8), "v": zeros(9, 2, 8), "cu_seqlens_q": [0, 4, 9]}
HEADS_FIRST = dict.fromkeys("qkv", zeros(2, 4, 6, 8))

FORWARD = [
    (TypeError, "q must be a CuPy, NumPy, torch, JAX or other DLPack array, got [1.0]", {"q": [1.0]}),
    (TypeError, "v must be a NumPy array, as q is, got None", {"v": None}),
    (TypeError, "q must have dtype float16, bfloat16, float32 or float64, got int32", {"q": Q.astype(np.int32)}),
    (TypeError, "got object", {"k": K.astype(object)}),
    (TypeError, "one dtype, got float32, float16 and float32", {"k": K.astype(np.float16)}),
    (TypeError, "masked array would lose its mask", {"k": np.ma.array(K)}),
    (ValueError, "same number of axes, at least 2; got q (2, 5, 4, 8), k (7, 2, 8)", {"k": K[0]}),
    (ValueError, "same number of axes, at least 2", dict.fromkeys("qkv", zeros(8))),
    (ValueError, "add a batch axis, q[None]", {**PACKED, "cu_seqlens_q": None}),
    (ValueError, "same batch axes", {"q": Q[:1]}),
    (ValueError, "k and v must have the same length and number of heads", {"v": K[:, :6]}),
    (ValueError, "q and k must have the same head size", {"q": Q[..., :4]}),
    (ValueError, "v's head size must be from 1 to 512, got 513", {"v": zeros(2, 7, 2, 513)}),
    (ValueError, "q's head size must be from 1 to 512, got 0", {"q": Q[..., :0], "k": K[..., :0]}),
    (ValueError, "q's 3 heads must be a multiple of k's 2", {"q": Q[:, :, :3]}),
    (ValueError, "multiple of k's 0", dict.fromkeys("kv", K[:, :, :0])),
    (ValueError, 'would fit layout="bshd"', {"layout": "bhsd", "q": zeros(2, 5, 4, 8)}),
    (ValueError, 'got shape (6, 6). The shapes would fit layout="bhsd"', {**HEADS_FIRST, "mask": np.tri(6) > 0}),
    (ValueError, '(2, 4, 6, 6). The shapes would fit layout="bhsd"', {**HEADS_FIRST, "bias": zeros(2, 4, 6, 6)}),
    (ValueError, 'got shape (4,). The shapes would fit layout="bhsd"', {**HEADS_FIRST, "alibi_slopes": zeros(4)}),
    (ValueError, 'length, 4; got 6. The shapes would fit layout="bhsd"', {**HEADS_FIRST, "kv_lens": [6, 3]}),
    (ValueError, "layout must be one of 'bshd', 'bhsd', got 'BSHD'", {"layout": "BSHD"}),
    (TypeError, "backend must be one of 'auto', 'hopper', 'portable', 'cpu', got None", {"backend": None}),
    (TypeError, "causal must be True or False, got 'yes'", {"causal": "yes"}),
    (TypeError, "causal must be True or False, got an object of type numpy.ndarray", {"causal": zeros(5, 7)}),
    (TypeError, "return_lse must be True or False, got 2", {"return_lse": 2}),
    (TypeError, "scale must be a Python or NumPy number, got [1.0]", {"scale": [1.0]}),
    (ValueError, "scale must be finite in float32, got nan", {"scale": float("nan")}),
    (ValueError, "scale must be finite", {"scale": 10**400}),
    (ValueError, "scale must be finite", {"scale": Fraction(10**400, 3)}),
    (TypeError, "causal must be True or False, got an int with too many digits", {"causal": 10**5000}),
    (TypeError, "window's left side must be an int or None", {"window": (np.timedelta64(1, "ns"), 0)}),
    (ValueError, "softcap must be above 0, or None for no cap, got 0.0", {"softcap": 0.0}),
    (ValueError, "dropout must be at least 0 and below 1, got 1", {"dropout": 1, "seed": 0}),
    (ValueError, "dropout=0.1 needs a seed", {"dropout": 0.1}),
    (TypeError, "seed must hold integers of at most 64 bits, got 1.5", {"dropout": 0.1, "seed": 1.5}),
    (TypeError, "seed must hold integers of at most 64 bits, got 'abc'", {"seed": "abc"}),
    (TypeError, "seed must be an int, an integer array or a JAX key, got dtype float32", {"seed": zeros(1)}),
    (ValueError, "seed must have one element; got shape (2,)", {"dropout": 0.1, "seed": [1, 2]}),
    (TypeError, "window must be a pair (left, right), got 4", {"window": 4}),
    (ValueError, "window must be a pair (left, right), got 3 items", {"window": (1, 2, 3)}),
    (ValueError, "right side must be at least 0, got -1; an open side is None", {"window": (3, -1), "causal": True}),
    (TypeError, "window's left side must be an int or None, got 1.0", {"window": (1.0, 0)}),
    (ValueError, "need q_offset", {"causal": True, "kv_lens": [7, 3]}),
    (ValueError, "need q_offset", {"alibi_slopes": [1, 2, 3, 4], "q_lens": [5, 3]}),
    (ValueError, "q_offset must have one value, or one per sequence: shape (2,); got shape (1,)", {"q_offset": [1]}),
    (TypeError, "q_offset must hold integers of at most 64 bits", {"q_offset": 2**70}),
    (TypeError, "q_lens must hold integers", {"q_lens": [True, False]}),
    (TypeError, "q_lens must be a number, a list of numbers or an array", {"q_lens": [[1], 2]}),
    (TypeError, "kv_lens must have dtype int32 or int64, got float32", {"kv_lens": zeros(2)}),
    (ValueError, "kv_lens must lie between 0 and k's length, 7; got 8", {"kv_lens": [8, 1]}),
    (ValueError, "q_lens must lie between 0 and q's length, 5; got -1", {"q_lens": np.array([-1, 1])}),
    (TypeError, "key_range must be a pair (start, stop)", {"key_range": zeros(2, 5, dtype=int)}),
    (ValueError, "key_range's stop must have one value, or shape (..., Lq) = (2, 5)", {"key_range": (0, [1, 2])}),
    (TypeError, "got float32; an additive mask goes in bias=", {"mask": zeros(5, 7)}),
    (TypeError, "got bool; a boolean mask goes in mask=", {"bias": zeros(5, 7, dtype=bool)}),
    (TypeError, "mask must be a NumPy array, as q is, got [[True]]", {"mask": [[True]]}),
    (ValueError, "(2, 4, 5, 7), where any axis may be 1; got shape (2, 5, 7)", {"mask": zeros(2, 5, 7, dtype=bool)}),
    (ValueError, "bias must have shape (Lq, Lk) = (5, 7)", {"bias": zeros(7, 5)}),
    (ValueError, "alibi_slopes must have shape (Hq,) = (4,) or (..., Hq) = (2, 4)", {"alibi_slopes": [1, 2]}),
    (ValueError, "sinks must have shape (Hq,) = (4,); got shape (2, 4)", {"sinks": zeros(2, 4)}),
    (TypeError, "sinks must hold real numbers, got 'none'", {"sinks": "none"}),
    (ValueError, "must be packed as (total, heads, channels)", {"cu_seqlens_q": [0, 5]}),
    (ValueError, "cu_seqlens_k needs cu_seqlens_q", {"cu_seqlens_k": [0, 5]}),
    (ValueError, "cu_seqlens_q must have shape (n + 1,) for n sequences, got (0,)", {**PACKED, "cu_seqlens_q": []}),
    (ValueError, "cu_seqlens_k must have cu_seqlens_q's shape (3,), got (2,)", {**PACKED, "cu_seqlens_k": [0, 9]}),
    (ValueError, "cu_seqlens_q must hold offsets that never decrease", {**PACKED, "cu_seqlens_q": [5, 4]}),
    (ValueError, "cu_seqlens_k must lie between 0 and k's length, 9; got 10", {**PACKED, "cu_seqlens_k": [0, 1, 10]}),
    (ValueError, "bias cannot be used with packed input", {**PACKED, "bias": zeros(9, 9)}),
    (ValueError, "out must have shape (2, 5, 4, 8), got (2, 7, 2, 8)", {"out": K.copy()}),
    (TypeError, "out must have dtype float32 when q has float32, got float64", {"out": Q.astype(float)}),
    (ValueError, "out must not overlap an input, but it shares memory with q", {"out": Q[::-1]}),
    (ValueError, "out must not overlap itself", {"out": np.broadcast_to(zeros(8), Q.shape)}),
    (ValueError, "out must be writeable", {"out": np.broadcast_to(Q.copy(), Q.shape)}),
]

BACKWARD = [
    (ValueError, "dout must have shape (2, 5, 4, 8), got (2, 4, 5, 8)", {"dout": Q.swapaxes(1, 2)}),
    (TypeError, "dout must have dtype float32", {"dout": Q.astype(float)}),
    (TypeError, "lse must be a NumPy array, as q is, got None", {"lse": None}),
    (ValueError, "lse must have shape (2, 4, 5), got (2, 5, 4)", {"lse": zeros(2, 5, 4)}),
    (TypeError, "dlse must have dtype float32", {"dlse": zeros(2, 4, 5, dtype=np.float16)}),
    (ValueError, "bias_grad=True needs a bias", {"bias_grad": True}),
    (ValueError, "needs the seed of the forward pass", {"dropout": 0.5}),
]


def attend(**arguments):
    return cuflash.attention(**{"q": Q, "k": K, "v": K, "backend": "cpu", **arguments})


@pytest.mark.parametrize(("error", "message", "arguments"), FORWARD, ids=[case[1] for case in FORWARD])
def test_forward(error, message, arguments):
    with pytest.raises(error, match=re.escape(message)):
        attend(**arguments)


@pytest.mark.parametrize(("error", "message", "arguments"), BACKWARD, ids=[case[1] for case in BACKWARD])
def test_backward(error, message, arguments):
    clean = {"dout": Q, "q": Q, "k": K, "v": K, "out": Q, "lse": zeros(2, 4, 5), "backend": "cpu"}
    with pytest.raises(error, match=re.escape(message)):
        cuflash.attention_backward(**clean | arguments)


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        ({"scale": 1}, {"scale": True}),
        ({"causal": 1}, {"causal": 1.0}),
        ({"window": (1, 0)}, {"window": (1.0, 0)}),
        ({"q_offset": 1}, {"q_offset": True}),
        ({"kv_lens": [1, 7]}, {"kv_lens": [1, 8]}),
        ({"out": Q.copy()}, {"out": Q}),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_remembered_call_does_not_excuse_a_similar_bad_one(valid, invalid):
    attend(**valid)
    with pytest.raises((TypeError, ValueError), match=next(iter(invalid))):
        attend(**invalid)


@pytest.mark.parametrize(("first", "second"), [("numpy", "torch"), ("torch", "jax"), ("jax", "numpy")])
def test_frameworks_cannot_be_mixed(first, second):
    q, k = convert(f"{first}-cpu", Q), convert(f"{second}-cpu", K)
    with pytest.raises(TypeError, match=f"(?i)k must be a {first} array, as q is, got a {second} array"):
        cuflash.attention(q, k, k)


@pytest.mark.gpu
def test_devices_cannot_be_mixed():
    q, k = convert("torch-gpu", Q), convert("torch-gpu", K)
    with pytest.raises(ValueError, match="v must be on q's device, GPU 0, but it is on the CPU"):
        cuflash.attention(q, k, k.cpu())
    with pytest.raises(TypeError, match="kv_lens must be a torch array on q's device"):
        cuflash.attention(q, k, k, kv_lens=convert("cupy", np.array([1, 2])))


@pytest.mark.parametrize(
    ("untidy", "clean"),
    [
        ({"causal": np.True_, "scale": np.float32(0.5)}, {"causal": True, "scale": 0.5}),
        ({"softcap": ml_dtypes.bfloat16(2)}, {"softcap": 2.0}),
        ({"window": [np.int64(2), None]}, {"window": (2, None)}),
        ({"alibi_slopes": 0.5}, {"alibi_slopes": [0.5] * 4}),
        ({"causal": True, "window": (2, 5)}, {"window": (2, 0)}),
        ({"kv_lens": (np.int16(3), np.uint8(3))}, {"kv_lens": 3}),
        ({"kv_lens": np.array([3, 7], np.int16), "q_lens": np.array(4, np.uint64)}, {"kv_lens": [3, 7], "q_lens": 4}),
        ({"dropout": 0.5, "seed": np.array([3], np.int8)}, {"dropout": 0.5, "seed": 3}),
        ({"key_range": [np.uint64(2), None]}, {"key_range": (np.full((2, 5), 2), 7)}),
        ({"mask": np.tri(5, 7, dtype=np.int64) * 256}, {"causal": True, "q_offset": 0}),
        ({"dropout": 0.5, "seed": 2**64 + 2**63}, {"dropout": 0.5, "seed": np.array([2**63], np.uint64)}),
        ({"dropout": 0, "seed": 5, "key_range": (None, None), "window": (None, None)}, {}),
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_untidy_arguments_work_like_clean_ones(untidy, clean):
    arrays = dict(zip("qkv", normal(Q.shape, K.shape, K.shape, dtype=np.float64), strict=True))
    np.testing.assert_allclose(attend(**arrays, **untidy), attend(**arrays, **clean), atol=1e-14)


@pytest.mark.parametrize("options", [{"mask": np.tri(7) > 0}, {"kv_lens": [7, 3]}], ids=["mask", "kv_lens"])
def test_the_other_layout_is_suggested_only_if_it_fits(options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        attend(**HEADS_FIRST, **options)
    assert "layout" not in str(caught.value)


def test_an_unclear_alignment_is_not_blamed_on_the_layout():
    with pytest.raises(ValueError, match="need q_offset") as caught:
        attend(q=zeros(2, 16, 8, 4), k=zeros(2, 4, 8, 4), v=zeros(2, 4, 8, 4), causal=True, kv_lens=[4, 2])
    assert "layout" not in str(caught.value)


def test_a_cache_takes_numpy_integers_of_any_width():
    (k,), cache = normal(K.shape, dtype=np.float32), zeros(2, *K.shape)
    cuflash.append(*cache, k, k, np.zeros(2, np.uint8))
    np.testing.assert_array_equal(cuflash.decode(k, *cache, np.array([7, 7], np.int16)), cuflash.decode(k, k, k))


@pytest.mark.parametrize("name", ["distributed", "compat.torch", "compat.flash_attn"])
def test_public_modules_offer_no_internal_names(name):
    pytest.importorskip("torch")
    module = importlib.import_module(f"cuflash.{name}")
    names = {name for name in vars(module) if not name.startswith("_")} - set(module.__all__)
    assert not [x for x in names if x.isupper() or getattr(vars(module)[x], "__module__", "").startswith("cuflash")]


def test_out_may_be_interleaved_with_the_inputs():
    (fused,) = normal((2, 5, 4, 2, 8), dtype=np.float32)
    q, k, v, out = (fused[:, :, part] for part in range(4))
    expected = attend(q=q, k=k, v=v)
    np.testing.assert_array_equal(attend(q=q, k=k, v=v, out=out), expected)
