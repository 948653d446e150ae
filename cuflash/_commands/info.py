"""What this machine has for the GPU backends, and how to get the rest."""

import ctypes
import importlib
import platform
import sys
from importlib import metadata
from typing import NamedTuple

import cuflash
from cuflash import _gpu
from cuflash._errors import BackendError
from cuflash._gpu import compiler

_MISSING = "not found"


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest CUDA that it runs
    cards: list[str]


def run() -> None:
    driver = find_driver()
    facts = {
        "cuflash": cuflash.__version__,
        "Python": platform.python_version(),
        "NumPy": _imported_version("numpy"),
        "GPU": ", ".join(driver.cards) if driver and driver.cards else _MISSING,
        "driver": "CUDA {}.{}".format(*driver.cuda) if driver else _MISSING,
        "CuPy": _imported_version("cupy"),
        "NVRTC": _nvrtc_version(),
        "cuda-bindings": _imported_version("cuda.bindings"),
        "torch": _installed_version("torch"),
        "JAX": _installed_version("jax"),
        "kernel cache": str(compiler._cache_directory()),
    }
    for name, fact in facts.items():
        print(f"{name:15}{fact}")
    print(f"\n{advice(driver)}")


def advice(driver: Driver | None) -> str:
    """Whether the GPU can be used, and if not, what to do about it."""
    if driver is None or not driver.cards:
        return (
            "No NVIDIA GPU answers, so attention runs on the CPU backend.\n"
            f"To use a GPU, install its driver; then, {compiler.INSTALL_HINT}."
        )
    if driver.cuda[0] < 12:
        return "The driver is too old: install one that runs CUDA 12 or newer."
    try:
        _gpu.device(0)
    except BackendError as error:
        extra = f"cuda{min(driver.cuda[0], 13)}"
        return f'The GPU cannot be used yet. {error}.\nFor this driver, that is: pip install ".[{extra}]"'
    return "The GPU is ready."


def find_driver() -> Driver | None:
    """Asks the driver itself, since CuPy and cuda-bindings may be what is missing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, count, card = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(count))
    cards = []
    for ordinal in range(count.value):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        library.cuDeviceGet(ctypes.byref(card), ordinal)
        library.cuDeviceGetName(name, len(name), card)
        library.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), card)
        cards.append(f"{name.value.decode()} (sm_{major.value}{minor.value})")
    return Driver((version.value // 1000, version.value % 1000 // 10), cards)


def _imported_version(module: str) -> str:
    try:
        return str(importlib.import_module(module).__version__)
    except ModuleNotFoundError:
        return _MISSING
    except Exception as error:  # A broken installation is what this command is for.
        return f"installed, but importing it raises {type(error).__name__}"


def _installed_version(distribution: str) -> str:
    """Spares the seconds that importing a framework takes."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return f"{_MISSING} (optional)"


def _nvrtc_version() -> str:
    try:
        return "{}.{}".format(*compiler.nvrtc().getVersion())
    except BackendError:
        return _MISSING
