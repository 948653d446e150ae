"""Real activations have outliers and a shared offset, which normal random numbers lack."""

import functools
from pathlib import Path

import numpy as np
import pytest
from support import accuracy
from support.backends import to_cupy, to_numpy
from support.variants import CAUSAL, dtype_named, variant

import cuflash
from cuflash import _gpu

MODELS = ["gpt2", "smollm2"]


@functools.cache
def activations(model, dtype):
    """q, k, v and a random dout, and their truth."""
    with np.load(Path(__file__).parent / "data" / f"{model}.npz") as file:
        arrays = [file["q"], file["k"], file["v"], np.random.default_rng(0).standard_normal(file["q"].shape)]
    arrays = [x.astype(dtype_named(dtype)) for x in arrays]
    return arrays, accuracy.Truth(*arrays, causal=True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("variant", [CAUSAL, variant("bfloat16", 64, "causal"), variant("float32", 64, "causal")])
def test_every_backend(backend, variant, model):
    arrays, truth = activations(model, variant.dtype)
    truth.check(backend.results(*arrays, causal=True), normal=False, floor=False)


def through_numpy(arrays):
    return accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True)


def through_cupy(arrays):
    return {name: to_numpy(x) for name, x in through_numpy(map(to_cupy, arrays)).items()}


def through_torch(arrays):
    torch = pytest.importorskip("torch")
    device, dtype = "cuda" if torch.cuda.is_available() and _gpu.usable() else "cpu", arrays[0].dtype
    q, k, v, dout = (torch.from_numpy(x.astype(np.float32)).to(device, getattr(torch, dtype.name)) for x in arrays)
    out, lse = cuflash.attention(*(x.requires_grad_() for x in (q, k, v)), causal=True, return_lse=True)
    out.backward(dout)
    found = {"out": out, "lse": lse, "dq": q.grad, "dk": k.grad, "dv": v.grad}
    return {name: x.detach().float().cpu().numpy() for name, x in found.items()}


def through_jax(arrays):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(q, k, v, dout):
        attend = functools.partial(cuflash.attention, causal=True, return_lse=True)
        out, pull_back, lse = jax.vjp(attend, q, k, v, has_aux=True)
        return out, lse, *pull_back(dout)

    return dict(zip(["out", "lse", "dq", "dk", "dv"], map(np.asarray, step(*arrays)), strict=True))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "through", [through_numpy, pytest.param(through_cupy, marks=pytest.mark.gpu), through_torch, through_jax]
)
def test_every_framework(through, dtype, model):
    arrays, truth = activations(model, dtype)
    truth.check(through(arrays), normal=False, floor=False)
