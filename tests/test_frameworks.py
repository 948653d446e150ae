"""What holds for every kind of array, on every device."""

import doctest
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import accuracy
from support.frameworks import EVERYWHERE, ON_GPU, assert_accurate, assert_identical, convert, inputs, normal, to_numpy

import cuflash
from cuflash import _api, _gpu

everywhere = pytest.mark.parametrize("kind", EVERYWHERE)


def converted(kind, arrays):
    return [convert(kind, array) for array in arrays]


def test_importing_cuflash_imports_no_framework():
    code = "import sys, cuflash; cuflash.reference.attention; print({'torch', 'jax', 'cupy'} & set(sys.modules))"
    environment = {**os.environ, "PYTHONPATH": str(Path(cuflash.__file__).parent.parent)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "set()\n"


def test_the_docstrings_examples_run():
    failed, attempted = doctest.testmod(_api)
    assert attempted and not failed


@everywhere
def test_both_passes_return_the_callers_kind(kind):
    arrays = converted(kind, inputs())
    found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True)
    assert_accurate(found, *arrays, causal=True)
    like = convert({"dlpack-cpu": "numpy", "dlpack-gpu": "cupy"}.get(kind, kind), np.zeros(1, np.float32))
    for name, result in found.items():
        assert (type(result), result.device) == (type(like), like.device), name
        assert to_numpy(result).dtype.name == ("float32" if name == "lse" else "bfloat16"), name


@everywhere
@pytest.mark.parametrize("small_options", ["own arrays", "lists", "NumPy arrays"])
def test_options_of_every_form(kind, small_options):
    (bias,) = normal((1, 4, 150, 150), dtype=np.float32, seed=1)
    options = {"kv_lens": np.array([150, 70], np.int32), "sinks": np.float32([0, 1, 2, -1]), "seed": np.array(-7)}
    forms = {"own arrays": lambda x: convert(kind, x), "lists": np.ndarray.tolist, "NumPy arrays": np.asarray}
    given = {name: forms[small_options](value) for name, value in options.items()}
    arrays = converted(kind, inputs())
    found = accuracy.results(
        cuflash.attention, cuflash.attention_backward, *arrays, bias=convert(kind, bias), dropout=0.25, **given
    )
    assert_accurate(found, *arrays, bias=bias, dropout=0.25, **options)


@everywhere
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 64), {}),
        ((40, 64), {"layout": "bhsd"}),
        ((2, 3, 40, 64), {"layout": "bhsd"}),
        ((2, 3, 40, 2, 64), {}),
        ((0, 40, 2, 64), {}),
        ((40, 2, 64), {"cu_seqlens_q": [0, 7, 7, 38], "layout": "bhsd"}),
    ],
    ids=str,
)
def test_ranks_and_layouts(kind, shape, options):
    arrays = converted(kind, normal(*[shape] * 4))
    found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, causal=True, **options)
    assert_accurate(found, *arrays, causal=True, **options)


@pytest.mark.parametrize("kind", [kind for kind in EVERYWHERE if "jax" not in str(kind)])
def test_out_is_filled_and_returned(kind):
    q, k, v, out = converted(kind, inputs())
    assert cuflash.attention(q, k, v, causal=True, out=out) is out
    assert_accurate({"out": out}, q, k, v, causal=True)


@everywhere
def test_eight_new_threads_at_once(kind):
    problems = [converted(kind, inputs(seed=seed)[:3]) for seed in range(8)]

    def repeat(arrays):
        return [cuflash.attention(*arrays, causal=True) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        repeats = list(pool.map(repeat, problems))
    for arrays, outs in zip(problems, repeats, strict=True):
        expected = cuflash.attention(*arrays, causal=True)
        for out in outs:
            assert_identical(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_GPU)
def test_the_cpu_backend_serves_gpu_arrays(kind):
    arrays = converted(kind, inputs())
    options = {"dropout": 0.5, "seed": 3, "kv_lens": [9, 150], "backend": "cpu"}
    found = accuracy.results(cuflash.attention, cuflash.attention_backward, *arrays, **options)
    assert_accurate(found, *arrays, **options)
    assert found["out"].__dlpack_device__()[0] == 2, "the result has left the GPU"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_GPU)
def test_device_lengths_are_clamped_unless_checked(kind, monkeypatch):
    q, k, v, lengths = converted(kind, [*inputs()[:3], np.array([-1, 151], np.int32)])
    assert_accurate({"out": cuflash.attention(q, k, v, kv_lens=lengths)}, q, k, v, kv_lens=[0, 150])
    monkeypatch.setenv("CUFLASH_CHECK", "1")
    with pytest.raises(ValueError, match="kv_lens must lie between 0 and k's length"):
        cuflash.attention(q, k, v, kv_lens=lengths)


@pytest.mark.parametrize("kind", ["numpy", "torch-cpu"])
def test_a_named_gpu_backend_takes_host_arrays_there_or_says_what_is_missing(kind):
    q, k, v, _ = converted(kind, inputs())
    if _gpu.usable():
        assert_accurate({"out": cuflash.attention(q, k, v, causal=True, backend="portable")}, q, k, v, causal=True)
    else:
        with pytest.raises(cuflash.BackendError, match=r"pip install|driver"):
            cuflash.attention(q, k, v, causal=True, backend="portable")


@pytest.mark.gpu
def test_numpy_arrays_of_any_strides_go_to_the_gpu(monkeypatch):
    monkeypatch.setattr("cuflash._cpu.run", lambda *arguments: pytest.fail("the CPU backend ran"))
    q, k, v, dout = inputs(length=151)
    q, k, v = q[:, ::-1], np.asfortranarray(k), np.broadcast_to(v[:1], v.shape)
    out = np.empty((*q.shape, 2), q.dtype)[..., 1]
    _, lse = cuflash.attention(q, k, v, causal=True, return_lse=True, out=out)
    dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True)
    assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, q, k, v, dout, causal=True)
