"""The stand-in for torch's attention, against torch's own."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel

import cuflash
from cuflash.compat.torch import scaled_dot_product_attention as ours

theirs = torch.nn.functional.scaled_dot_product_attention

# The shapes of query, key and value but for the channels, and the keywords. A mask is a dtype and a shape.
CASES = {
    "plain": ((2, 3, 20), (2, 3, 20), (2, 3, 20), {}),
    "causal": ((2, 3, 20), (2, 3, 20), (2, 3, 20), {"is_causal": True, "scale": 0.7}),
    "causal-few-queries": ((2, 3, 5), (2, 3, 20), (2, 3, 20), {"is_causal": True}),
    "causal-few-keys": ((2, 3, 20), (2, 3, 5), (2, 3, 5), {"is_causal": True}),
    "one-query": ((2, 4, 1), (2, 2, 20), (2, 2, 20), {"enable_gqa": True}),
    "two-axes": ((7,), (9,), (9,), {"is_causal": True}),
    "three-axes": ((3, 7), (3, 9), (3, 9), {}),
    "three-axes-grouped": ((4, 7), (2, 9), (2, 9), {"enable_gqa": True}),
    "five-axes": ((2, 2, 3, 7), (2, 2, 3, 9), (2, 2, 3, 9), {}),
    "shared-keys": ((2, 3, 7), (9,), (1, 3, 9), {}),
    "shared-query": ((7,), (2, 3, 9), (2, 3, 9), {}),
    "one-kv-head": ((2, 3, 7), (2, 1, 9), (2, 1, 9), {}),
    "mask": ((2, 3, 7), (2, 3, 9), (2, 3, 9), {"attn_mask": (torch.bool, (2, 1, 7, 9))}),
    "mask-per-head": ((3, 3, 7), (3, 3, 9), (3, 3, 9), {"attn_mask": (torch.bool, (3, 7, 9))}),
    "mask-three-axes": ((3, 7), (3, 9), (3, 9), {"attn_mask": (torch.bool, (3, 1, 9))}),
    "bias": ((2, 3, 7), (2, 3, 9), (2, 3, 9), {"attn_mask": (torch.float32, (3, 7, 9))}),
    "bias-two-axes": ((7,), (9,), (9,), {"attn_mask": (torch.float32, (7, 9))}),
}
ON_GPU = ("causal-few-queries", "one-query", "shared-keys", "mask")


def arguments(name, device="cpu"):
    torch.manual_seed(0)
    *shapes, options = CASES[name]
    tensors = [torch.randn(*shape, 16, device=device, requires_grad=True) for shape in shapes]
    if "attn_mask" in options:
        dtype, shape = options["attn_mask"]
        values = torch.randn(shape, device=device)
        tensors.append(values > 0 if dtype == torch.bool else values.requires_grad_())
        if dtype == torch.bool and shape[-2] > 1:
            tensors[-1][..., 2, :] = False
    return tensors, {key: value for key, value in options.items() if key != "attn_mask"}


def results(function, tensors, options):
    out = function(*tensors, **options)
    with torch.no_grad():
        inferred = function(*tensors, **options)
    return out, inferred, torch.autograd.grad(out.sin().sum(), [x for x in tensors if x.requires_grad])


@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in CASES), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_GPU)],
)
def test_results_and_gradients(name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a build of torch with CUDA")
    given = arguments(name, device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(theirs, *given)
    torch.testing.assert_close(results(ours, *given), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["causal-few-queries", "one-query", "shared-keys", "bias"])
def test_compiled(name):
    torch.compiler.reset()
    compiled, given = torch.compile(ours, fullgraph=True, backend="aot_eager"), arguments(name)
    torch.testing.assert_close(results(compiled, *given), results(ours, *given))


@pytest.mark.parametrize(("keys", "compiled"), [(9, False), (20, False), (9, True)])  # 20 make it a step of decoding
def test_a_transposed_query_gives_a_transposed_result(keys, compiled):
    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager") if compiled else ours
    q, k = (torch.randn(2, length, 4, 8).transpose(1, 2) for length in (6, keys))
    torch.testing.assert_close(*(f(q, k, k).transpose(1, 2).view(2, 6, 32) for f in (function, theirs)))
    assert ours(q.contiguous(), k, k).is_contiguous()


def test_numpy_scalars_compile():
    def layer(q, scale, left):
        return cuflash.attention(q, q, q, scale=scale, softcap=np.float32(0.3), window=(left, np.int64(1)))

    compiled, q = torch.compile(layer, fullgraph=True, backend="eager"), torch.randn(1, 6, 2, 8)
    scalars = 1 / np.sqrt(8), np.int64(2)
    torch.testing.assert_close(compiled(q, *scalars), layer(q, *scalars))


@pytest.mark.parametrize(("kind", "diagonal"), [("causal_upper_left", 0), ("causal_lower_right", 15)])
def test_causal_biases(kind, diagonal):
    from torch.nn.attention import bias

    tensors, _ = arguments("causal-few-queries")
    expected = results(theirs, tensors, {"attn_mask": torch.ones(5, 20, dtype=torch.bool).tril(diagonal)})
    torch.testing.assert_close(results(ours, tensors, {"attn_mask": getattr(bias, kind)(5, 20)}), expected)


def test_dropout_follows_torchs_generator():
    q, v = torch.zeros(4, 64, 64), torch.eye(64).expand(4, -1, -1)
    weights = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        weights.append(ours(q, q, v, None, 0.25))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert (weights[0] == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("heads", "options", "named"),
    [
        ((4, 2, 2), {}, "enable_gqa"),
        ((4, 2, 4), {"enable_gqa": True}, "key and value"),
        ((2, 2, 2), {"dropout_p": 1.0}, "dropout_p"),
        ((2, 2, 2), {"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "attn_mask"),
    ],
)
def test_refusals(heads, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        ours(*(torch.ones(1, count, 5, 8) for count in heads), **options)
