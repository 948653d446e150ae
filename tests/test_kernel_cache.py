"""When kernels are compiled, where they are kept, and what happens when that place or the compiler is unfit."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.dry_run import DryRun

import cuflash
from cuflash import _gpu
from cuflash._gpu import compiler, params
from cuflash._gpu.source import Program

cupy = pytest.importorskip("cupy")

SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }'
BUILD = f"from cuflash._gpu import compiler; print(compiler.build_cached({SOURCE!r}, 'sm_90a').read_bytes().hex())"
# The very first call comes from a thread that has never touched CUDA.
FIRST_CALL = """
import concurrent.futures, cupy, numpy, cuflash
x = cupy.asarray(numpy.ones((1, 200, 2, 64), numpy.float16))
print(concurrent.futures.ThreadPoolExecutor().submit(cuflash.attention, x, x, x).result().get().mean(dtype=float))
"""
FROM_NUMPY = "import numpy, cuflash; print(cuflash.attention(*numpy.ones((3, 9, 64), 'e'), backend='portable').max())"
AT_ONCE = f"""
import multiprocessing
from cuflash._gpu import compiler
def build(_):
    together.wait()
    return compiler.build_cached({SOURCE!r}, 'sm_90a').read_bytes().hex()
compiler.nvrtc()
context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    print(*pool.map(build, range(8), chunksize=1))
"""


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CUFLASH_CACHE_DIR", str(tmp_path))
    return tmp_path


def outputs(code, count=1, **variables):
    """Of as many processes, all at once."""
    environment = os.environ | {"PYTHONPATH": str(Path(cuflash.__file__).parent.parent), **variables}
    command = [sys.executable, "-c", code]
    children = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    printed = [child.communicate(timeout=300)[0].strip() for child in children]
    assert [child.returncode for child in children] == [0] * count
    return printed


@pytest.mark.parametrize("architecture", [90, 80])
def test_200_lengths_and_batch_sizes_need_no_new_kernel(architecture):
    framework = DryRun(architecture)

    def zeros(*shape, dtype=np.float16):
        return framework.own(np.broadcast_to(np.zeros(shape[-1], dtype), shape))

    def call(batch, length, kv_length):
        q, k, lse = zeros(batch, length, 8, 64), zeros(batch, kv_length, 2, 64), zeros(batch, 8, length, dtype="f")
        cuflash.attention(q, k, k, causal=True)
        cuflash.attention_backward(q, q, k, k, q, lse, causal=True)
        cuflash.decode(zeros(4, 1, 8, 64), zeros(4, kv_length, 2, 64), zeros(4, kv_length, 2, 64))

    call(2, 300, 300)
    known = set(framework.card.programs)
    for length in range(1, 201):
        call(1 + length % 5, length**2, 1 + 37 * length)
    assert set(framework.card.programs) == known


def test_eight_processes_share_a_cold_cache_and_a_ninth_compiles_nothing(cache):
    (code,) = set(outputs(AT_ONCE)[0].split())
    assert bytes.fromhex(code).startswith(b"\x7fELF")
    assert sorted(path.suffix for path in cache.iterdir()) == [".cubin", ".sha256"]
    with mock.patch.object(compiler, "build", side_effect=AssertionError):
        assert compiler.build_cached(SOURCE, "sm_90a").read_bytes().hex() == code


def test_several_threads_load_the_compiler_at_once():
    code = f"""
import concurrent.futures, cupy
from cuflash._gpu import compiler
built = concurrent.futures.ThreadPoolExecutor(4).map(compiler.build, [{SOURCE!r}] * 4, ["sm_90a"] * 4)
print(*(binary.code[1:4].decode() for binary in built))
"""
    assert outputs(code) == ["ELF ELF ELF ELF"]


def test_a_worker_that_outlives_the_main_script_still_compiles(cache):
    code = f"""
import concurrent.futures, time
from cuflash._gpu import compiler
compiler.nvrtc()
def work():
    while not concurrent.futures.thread._shutdown:
        time.sleep(0.01)
    print(len(compiler.build_all([{SOURCE!r}] * 2, "sm_90a")))
concurrent.futures.ThreadPoolExecutor().submit(work)
"""
    assert outputs(code) == ["2"]


@pytest.mark.gpu
def test_eight_processes_make_their_first_call_from_a_new_thread_on_a_cold_cache(cache):
    assert outputs(FIRST_CALL, 8) == ["1.0"] * 8


@pytest.mark.parametrize("code", [BUILD, pytest.param(FROM_NUMPY, marks=pytest.mark.gpu)], ids=["build", "call"])
def test_a_home_that_cannot_be_written(code, tmp_path):
    """A file stands for it, since permissions do not stop root."""
    (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    places = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}
    (printed,) = outputs(code, CUFLASH_CACHE_DIR="", XDG_CACHE_HOME="", **places)
    assert printed == "1.0" if code is FROM_NUMPY else bytes.fromhex(printed).startswith(b"\x7fELF")
    assert not list((tmp_path / "temporary").glob("cuflash*"))


@pytest.mark.parametrize("target", ["sm_90a", "compute_80"])
@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:200], lambda code: code[:-50] + bytes([code[-50] ^ 1]) + code[-49:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_file_is_rebuilt(cache, target, damage):
    path = compiler.build_cached(SOURCE, target)
    code = path.read_bytes()
    path.write_bytes(damage(code))
    assert compiler.build_cached(SOURCE, target).read_bytes() == code


def test_a_full_disk_keeps_no_part_of_a_file(cache):
    def write_part(path, contents, write=Path.write_bytes):
        if cache in path.parents:
            write(path, contents[:9])
            raise OSError("no space left")
        write(path, contents)

    with mock.patch.object(Path, "write_bytes", write_part):
        assert compiler.build_cached(SOURCE, "sm_90a").read_bytes().startswith(b"\x7fELF")
    assert not list(cache.iterdir())


@pytest.mark.parametrize(("card", "message"), [("120", "NVRTC is too old.*sm_120.*pip install"), ("70", "Turing")])
def test_a_card_that_cannot_be_compiled_for(monkeypatch, card, message):
    monkeypatch.setattr(compiler, "nvrtc", lambda: SimpleNamespace(getSupportedArchs=lambda: (70, 75, 80, 90)))
    monkeypatch.setattr(cupy.cuda, "Device", lambda ordinal: SimpleNamespace(attributes={}, compute_capability=card))
    with pytest.raises(cuflash.BackendError, match=message):
        _gpu.Device(0)


def test_a_preloaded_kernel_is_opened_once(cache):
    """On a card that is only a record of what CuPy was asked for."""
    device = object.__new__(_gpu.Device)
    device._cupy, device._kernels, device._target = mock.MagicMock(), {}, "sm_90a"
    programs = [Program("upload", params.Upload, {}, threads) for threads in (32, 64, 128)]
    device.preload(programs[:2])
    assert device._cupy.RawModule.call_count == 2
    for program in programs:
        device.load(program)
    device.preload(programs)
    opened = [Path(call.kwargs["path"]) for call in device._cupy.RawModule.call_args_list]
    assert opened == [compiler.build_cached(program.source(), "sm_90a") for program in programs]


def test_a_failure_of_an_old_nvrtc_names_the_fix(monkeypatch):
    monkeypatch.setattr(compiler.nvrtc(), "getVersion", lambda: (12, 0))
    with pytest.raises(cuflash.BackendError, match=r"(?s)NVRTC 12\.0 failed.*12\.4 or newer.*pip install"):
        compiler.build("#error an instruction that it lacks", "sm_90a")
