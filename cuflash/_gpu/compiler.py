"""Source to a file that `cupy.RawModule` loads, through NVRTC and a cache on disk. Needs no GPU.

`RawModule(code=...)` would do both, but it wants the toolkit's headers, flushes denormals, and adds an `-arch`
of its own, beside which NVRTC before 12.9 refuses `sm_90a`.
"""

import atexit
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cuflash._errors import BackendError

INSTALL_HINT = (
    'in a clone of cuflash, run pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows a CUDA version below 13'
)

# While one thread loads NVRTC, another would find the library but not yet its built-ins.
_loading = threading.Lock()


class Binary(NamedTuple):
    code: bytes
    report: str  # the compiler's warnings, and ptxas's account of registers and spills


@functools.cache
def nvrtc() -> Any:
    _give_cupy_a_cache()
    try:
        from cupy.cuda import nvrtc as module
    except (ImportError, OSError) as error:
        raise BackendError(f"CuPy cannot be imported ({error}): {INSTALL_HINT}") from error
    try:
        with _loading:
            module.getVersion()
    except Exception as error:
        raise BackendError(f"NVRTC cannot be loaded ({error}): {INSTALL_HINT}") from error
    return module


def target(architecture: int) -> str:
    """NVRTC's name for a card's machine code; the `a` unlocks wgmma."""
    return "sm_90a" if architecture == 90 else f"sm_{architecture}"


def build(source: str, target: str) -> Binary:
    """Machine code for an `sm_` target, PTX for a `compute_` one."""
    api = nvrtc()
    program = api.createProgram(source, "cuflash.cu", (), ())
    try:
        api.compileProgram(program, _options(target))
        # CuPy drops the last byte of either, a zero that a cubin file needs.
        code = api.getCUBIN(program) + b"\0" if target.startswith("sm_") else api.getPTX(program)
        return Binary(code, api.getProgramLog(program))
    except api.NVRTCError as error:
        message = "NVRTC {}.{}".format(*api.getVersion()) + f" failed on a kernel for {target}:"
        advice = f"\nThe kernels need NVRTC 12.4 or newer: {INSTALL_HINT}" if api.getVersion() < (12, 4) else ""
        raise BackendError(f"{message}\n{api.getProgramLog(program)}{advice}") from error
    finally:
        api.destroyProgram(program)


def build_cached(source: str, target: str) -> Path:
    """The built file. Its name is a hash of all that went into it, so a stale one is never found."""
    digest = hashlib.sha256(repr((source, _options(target), nvrtc().getVersion())).encode()).hexdigest()
    name = digest[:40] + (".cubin" if target.startswith("sm_") else ".ptx")
    path = _cache_directory() / name
    if _is_intact(path):
        return path
    code = build(source, target).code
    try:
        return _publish(code, path)
    except OSError:
        return _publish(code, _temporary_directory() / name)


def build_all(sources: Sequence[str], target: str) -> list[Path]:
    """Side by side, where Python allows it."""
    build_one = functools.partial(build_cached, target=target)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            paths = pool.map(build_one, sources)
        except RuntimeError:  # A pool takes no work once the main thread has reached its end.
            paths = map(build_one, sources)
        return list(paths)


def _options(target: str) -> tuple[str, ...]:
    return (f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v")


def _is_intact(path: Path) -> bool:
    """The driver trusts a file's contents, so a damaged one could crash it or compute wrong results."""
    try:
        return _checksum(path.read_bytes()) == path.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _checksum(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


def _publish(code: bytes, path: Path) -> Path:
    """Another process sees all of a file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        for destination, contents in ((path, code), (path.with_suffix(".sha256"), _checksum(code))):
            draft = Path(directory) / destination.name
            draft.write_bytes(contents)
            draft.replace(destination)
    return path


def _give_cupy_a_cache() -> None:
    """Importing CuPy fails if it cannot make its own cache folder, as in a read-only home."""
    if "CUPY_CACHE_DIR" not in os.environ and "cupy" not in sys.modules and importlib.util.find_spec("cupy"):
        try:
            os.makedirs(os.path.expanduser("~/.cupy/kernel_cache"), exist_ok=True)
        except OSError:
            os.environ["CUPY_CACHE_DIR"] = str(_temporary_directory() / "cupy")


def _cache_directory() -> Path:
    if chosen := os.environ.get("CUFLASH_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cuflash"


@functools.cache
def _temporary_directory() -> Path:
    """Stands in for a cache that cannot be written."""
    path = tempfile.mkdtemp(prefix="cuflash-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
