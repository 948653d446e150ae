"""Arrays of other libraries, which offer nothing but DLPack."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.frameworks import DEVICES, Foreign, assert_accurate, convert, inputs, normal

import cuflash


class Legacy(Foreign):
    """From before DLPack 1."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class WithNamespace(Foreign):
    def __array_namespace__(self):
        import torch

        return SimpleNamespace(from_dlpack=lambda array: WithNamespace(torch.from_dlpack(array)))


def small(count=3):
    return normal(*[(2, 5, 2, 4)] * count, dtype=np.float32)


@pytest.mark.parametrize("producer", [Foreign, Legacy])
def test_strided_views_are_read_in_place_and_let_go(producer):
    q, k, v = small()
    q, k, v = q[:, ::-1], np.asfortranarray(k), v[..., 1:]
    references = sys.getrefcount(q)
    out = cuflash.attention(*map(producer, (q, k, v)), kv_lens=producer(np.array([5, 2])), backend="cpu")
    gc.collect()
    assert sys.getrefcount(q) == references
    assert_accurate({"out": out}, q, k, v, kv_lens=[5, 2])


@pytest.mark.parametrize("device", DEVICES)
def test_a_producer_with_a_namespace_gets_its_own_kind_back(device):
    q, k, v, dout = (WithNamespace(convert(f"torch-{device}", array)) for array in inputs())
    out, lse = cuflash.attention(q, k, v, causal=True, return_lse=True)
    dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True)
    assert all(type(result) is WithNamespace for result in (out, lse, dq, dk, dv))
    assert out.array.dtype == q.array.dtype and out.array.device == q.array.device
    assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, q, k, v, dout, causal=True)


def test_a_read_only_out_is_refused():
    arrays = small(4)
    arrays[3].flags.writeable = False
    q, k, v, out = map(Foreign, arrays)
    with pytest.raises(ValueError, match="exports it as read-only"):
        cuflash.attention(q, k, v, out=out)


@pytest.mark.parametrize(
    ("producer", "error", "message"),
    [
        (SimpleNamespace(__dlpack_device__=lambda: (8, 0), __dlpack__=None), ValueError, "DLPack device type 8"),
        (SimpleNamespace(__dlpack_device__=lambda: (1, 0), __dlpack__=lambda stream: 7), TypeError, "capsule, got 7"),
        (Foreign(np.zeros((2, 2), np.complex64)), TypeError, "got DLPack's complex64"),
    ],
)
def test_unfit_producers_are_refused(producer, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention(producer, producer, producer)


@pytest.mark.gpu
def test_a_flipped_gpu_array():
    q, k, v, _ = (convert("cupy", array[:, ::-1]) for array in inputs(np.float16))
    assert_accurate({"out": cuflash.attention(*map(Foreign, (q, k, v)), causal=True)}, q, k, v, causal=True)


@pytest.mark.gpu
def test_the_call_waits_for_the_producers_stream():
    q, k, v, _ = (convert("torch-gpu", array) for array in inputs())
    import torch

    cuflash.attention(*map(Foreign, (q, k, v)), causal=True)  # compiling must not hide a race
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = cuflash.attention(*map(Foreign, (late.copy_(q), k, v)), causal=True)
    assert_accurate({"out": out}, q, k, v, causal=True)
