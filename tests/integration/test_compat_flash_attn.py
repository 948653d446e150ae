"""The stand-ins for flash-attn 2, against its documented meaning written out in torch."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from cuflash.compat import flash_attn as flash

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.4},
    "window": {"window_size": (5, 2)},
    "half-open": {"window_size": (-1, 2)},
    "everything": {"causal": True, "window_size": (6, -1), "softcap": 1.5, "alibi_slopes": (0.1, 0.2, 0.3, 0.4)},
}


def on(*names):
    """Every set of options on the CPU, and the named ones on the GPU."""
    cases = [
        *((name, "cpu") for name in OPTIONS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in names),
    ]
    return pytest.mark.parametrize(("options", "device"), cases, indirect=True)


@pytest.fixture
def device(request):
    kind = getattr(request, "param", "cpu")
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a build of torch with CUDA")
    torch.manual_seed(0)
    with torch.device(kind):
        yield


@pytest.fixture
def options(request, device):
    return {name: torch.tensor(x) if name == "alibi_slopes" else x for name, x in OPTIONS[request.param].items()}


def truth(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence's result and lse."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind.abs()
    left, right = (side if side >= 0 else 10**9 for side in window_size)
    scores = scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v), scores.logsumexp(-1)


def assert_same(found, expected, leaves=()):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    if leaves:
        assert_same(*(torch.autograd.grad(x.sin().sum(), leaves, retain_graph=True) for x in (found, expected)))


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@on("causal")
def test_batches(options, device):
    q, kv, qkv = (torch.randn(2, *x, 16, requires_grad=True) for x in ((7, 4), (12, 2, 2), (9, 3, 4)))
    out, lse = map(torch.stack, zip(*(truth(q[b], *kv[b].unbind(1), **options) for b in range(2)), strict=True))
    assert_same(flash.flash_attn_func(q, *kv.unbind(2), **options), out, (q, kv))
    assert_same(flash.flash_attn_kvpacked_func(q, kv, **options), out, (q, kv))
    assert_same(flash.flash_attn_kvpacked_func(q, kv, **options, return_attn_probs=True)[:2], (out, lse))
    expected = torch.stack([truth(*row.unbind(1), **options)[0] for row in qkv])
    assert_same(flash.flash_attn_qkvpacked_func(qkv, **options), expected, (qkv,))


@on("causal")
def test_packed_sequences(options, device):
    q, kv, qkv = (torch.randn(*x, 16, requires_grad=True) for x in ((11, 4), (20, 2, 2), (11, 3, 4)))
    sequences = zip(q.split([3, 8]), kv.split([12, 8]), strict=True)
    expected = torch.cat([truth(queries, *pairs.unbind(1), **options)[0] for queries, pairs in sequences])
    packing = offsets(0, 3, 11), offsets(0, 12, 20), 8, 12
    assert_same(flash.flash_attn_varlen_func(q, *kv.unbind(1), *packing, **options), expected, (q, kv))
    assert_same(flash.flash_attn_varlen_kvpacked_func(q, kv, *packing, **options), expected, (q, kv))
    with torch.no_grad():
        pools, table = kv.view(5, 4, 2, 2, 16).flip(0).unbind(2), offsets([4, 3, 2], [1, 0, 0])
        assert_same(flash.flash_attn_varlen_func(q, *pools, *packing, **options, block_table=table), expected)
    expected = torch.cat([truth(*rows.unbind(1), **options)[0] for rows in qkv.split([3, 8])])
    assert_same(flash.flash_attn_varlen_qkvpacked_func(qkv, packing[0], 8, **options), expected, (qkv,))


def rotated(x, angles, interleaved):
    """Turns the first 8 channels of `(L, H, D)` by `(L, 4)`."""
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(angles.cos(), angles.sin())[:, None]
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def check_cache(options, storage, rotary, new):
    q, (k, v), rows = torch.randn(2, 3, 4, 16), torch.randn(2, 2, new, 2, 16), torch.randn(2, 2, 24, 2, 16)
    angles, lengths, padding = torch.randn(24, 4), [5, 17], [2, 9] if storage == "leftpad" else [0, 0]
    # Each storage's arrangement of the two sequences' rows, and its keywords.
    arranged, keywords = {
        "dense": (torch.clone, {}),
        "spare rows": (lambda x: torch.cat([x, 0 * x], 1), {}),
        "leftpad": (torch.clone, {"cache_leftpad": offsets(*padding)}),
        "indexed": (lambda x: torch.stack([x[:, 1], 0 * x[:, 0], x[:, 0]], 1), {"cache_batch_idx": offsets(2, 0)}),
        "paged": (lambda x: x.view(2, 6, 8, 2, 16).flip(1), {"block_table": offsets([5, 4, 3], [2, 1, 0])}),
    }[storage]
    if rotary:
        keywords.update(rotary_cos=angles.cos(), rotary_sin=angles.sin())
    if rotary == "halves":
        keywords["rotary_interleaved"] = False
    caches, given = arranged(rows), offsets(*lengths)
    found = flash.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=given, return_softmax_lse=True, **keywords, **options
    )

    for b, length in enumerate(lengths):
        queries, keys = q[b], k[b]
        if rotary:
            count = 3 if "causal" in options or "window_size" in options else 1
            queries = rotated(queries, angles[length : length + count], rotary == "pairs")
            keys = rotated(keys, angles[length : length + new], rotary == "pairs")
        rows[0, b, length : length + new], rows[1, b, length : length + new] = keys, v[b]
        assert_same((found[0][b], found[1][b]), truth(queries, *rows[:, b, padding[b] : length + new], **options))
    assert_same(caches, arranged(rows))
    assert given.tolist() == lengths


@on()
@pytest.mark.parametrize("storage", ["dense", "spare rows", "leftpad", "indexed", "paged"])
def test_caches(options, device, storage):
    for rotary, new in itertools.product((None, "pairs", "halves"), (3, 2)):
        check_cache(options, storage, rotary, new)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cache_on_the_gpu(device):
    check_cache({"causal": True}, "indexed", "pairs", 3)


@pytest.mark.parametrize("length", [None, 10, np.int64(10)])
def test_a_cache_that_is_only_read(device, length):
    q, caches = torch.randn(1, 2, 4, 16, requires_grad=True), torch.randn(2, 1, 24, 2, 16)
    found = flash.flash_attn_with_kvcache(q, *caches, cache_seqlens=length, num_splits=2)
    assert_same(found[0], truth(q[0], *caches[:, 0, :length])[0])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 1, 3, 8), None), ((2, 1, 2, 4), None), ((1, 1, 2, 8), None), ((2, 2, 8), None), ((2, 1, 2, 8), torch.half)],
)
def test_a_query_that_does_not_fit_leaves_the_cache_alone(shape, dtype):
    caches, k = torch.zeros(2, 2, 16, 2, 8), torch.ones(2, 1, 2, 8)
    with pytest.raises((TypeError, ValueError), match="q and k must"):
        flash.flash_attn_with_kvcache(torch.ones(shape, dtype=dtype), *caches, k, k, cache_seqlens=3)
    assert not caches.any()


def test_untidy_arguments():
    q, slopes = torch.randn(1, 4, 2, 8, requires_grad=True), torch.nn.Parameter(torch.rand(2))
    found = flash.flash_attn_func(q, q, q, window_size=None, softcap=None, alibi_slopes=slopes)
    assert_same(found[0], truth(q[0], q[0], q[0], alibi_slopes=slopes)[0], (q,))
    assert torch.autograd.grad(found.sum(), slopes, allow_unused=True) == (None,)
    with pytest.raises(TypeError, match="cache_seqlens must be an int or a tensor"):
        flash.flash_attn_with_kvcache(q, *torch.zeros(2, 1, 8, 2, 8), q, q, cache_seqlens=[3])


def test_compiled():
    def layer(qkv, caches, lengths):
        step = flash.flash_attn_with_kvcache(qkv[:, :, 0], *caches, qkv[:, :, 1], qkv[:, :, 2], cache_seqlens=lengths)
        return step + flash.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(2, -1))

    qkv, caches = torch.randn(2, 5, 3, 2, 16), [torch.randn(2, 16, 2, 16) for _ in "kv"]
    copies = [cache.clone() for cache in caches]
    found = torch.compile(layer, fullgraph=True, backend="aot_eager")(qkv, copies, offsets(3, 8))
    assert_same((found, copies), (layer(qkv, caches, offsets(3, 8)), caches))


def test_dropout():
    q, v = torch.zeros(2, 64, 1, 64), torch.eye(64)[:, None].expand(2, -1, -1, -1)
    assert (flash.flash_attn_func(q, q, v, 0.25) == 0).float().mean() == pytest.approx(0.25, abs=0.03)


X, INDEX = torch.ones(1, 4, 2, 8), offsets(0)
REFUSALS = {
    "return_attn_probs": lambda: flash.flash_attn_func(X, X, X, 0.1, return_attn_probs=True),
    "qkv must have shape": lambda: flash.flash_attn_qkvpacked_func(X),
    "dropout_p": lambda: flash.flash_attn_varlen_func(X[0], X, X, INDEX, INDEX, 4, 4, 0.1, block_table=INDEX[None]),
    "k and v must": lambda: flash.flash_attn_with_kvcache(X, X, X, X),
    "cache_seqlens": lambda: flash.flash_attn_with_kvcache(X, X, X, X, X),
    "rotary_cos": lambda: flash.flash_attn_with_kvcache(X, X, X, rotary_cos=X, rotary_sin=X),
    "cache_batch_idx": lambda: flash.flash_attn_with_kvcache(X, X, X, cache_batch_idx=INDEX, block_table=INDEX[None]),
}


@pytest.mark.parametrize("named", REFUSALS)
def test_refusals(named):
    with pytest.raises(ValueError, match=named):
        REFUSALS[named]()
