"""Moves NumPy arrays into each framework, on each device, and back."""

import ml_dtypes
import numpy as np
import pytest

from support import backends
from support.accuracy import Truth
from support.cache_truth import FP8

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
ON_CPU = ["numpy", "torch-cpu", "jax-cpu", "dlpack-cpu"]
ON_GPU = ["cupy", "torch-gpu", "jax-gpu", "dlpack-gpu"]
EVERYWHERE = [*ON_CPU, *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ON_GPU)]


class Foreign:
    """An array of some other library: all it has is DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)


def normal(*shapes, dtype=BFLOAT16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def inputs(dtype=BFLOAT16, batch=2, length=150, seed=0):
    """q, k, v and dout, in the one head size that the frameworks' tests compile kernels for."""
    q_shape, kv_shape = (batch, length, 4, 64), (batch, length, 2, 64)
    return normal(q_shape, kv_shape, kv_shape, q_shape, dtype=dtype, seed=seed)


def convert(kind, value):
    """Anything but NumPy arrays and tuples of them passes unchanged."""
    framework, _, device = kind.partition("-")
    if isinstance(value, tuple):
        return tuple(convert(kind, item) for item in value)
    if framework == "numpy" or not isinstance(value, np.ndarray):
        return value
    if framework == "cupy":
        return backends.to_cupy(value)
    if framework == "dlpack":
        return Foreign(convert(f"torch-{device}", value))
    if framework == "jax":
        return pytest.importorskip("jax").device_put(value, jax_device(device))
    torch = pytest.importorskip("torch")
    if value.dtype in (BFLOAT16, FP8):
        bits = torch.tensor(value.view(f"i{value.itemsize}"), device=torch_device(device))
        return bits.view(getattr(torch, value.dtype.name))
    return torch.tensor(value, device=torch_device(device))


def torch_device(device):
    if device == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return "cuda" if device == "gpu" else "cpu"


def jax_device(device):
    jax = pytest.importorskip("jax")
    if device == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax.devices(device)[0]


def to_numpy(array):
    if isinstance(array, Foreign):
        return to_numpy(array.array)
    module = type(array).__module__
    if module.startswith("cupy"):
        return backends.to_numpy(array)
    if not module.startswith("torch"):
        return np.asarray(array)
    tensor = array.detach().cpu()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.float().numpy().astype(dtype) if dtype in (BFLOAT16, FP8) else tensor.numpy()


def assert_accurate(found, *arrays, **options):
    """`found` has some of out, lse and the gradients by name; `arrays` are q, k, v, and perhaps dout and dlse."""
    Truth(*map(to_numpy, arrays), **options).check({name: to_numpy(array) for name, array in found.items()})


def assert_identical(first, second):
    first, second = to_numpy(first), to_numpy(second)
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    np.testing.assert_array_equal(first.astype(np.float64), second.astype(np.float64))
