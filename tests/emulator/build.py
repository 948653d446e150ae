"""g++ turns the runtime and each kernel variant into shared objects, cached on disk by a hash of what went in."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from cuflash import _gpu
from cuflash._gpu import compiler
from cuflash._gpu.source import SOURCES

HERE = Path(__file__).parent
COMPILER = os.environ.get("CUFLASH_EMULATOR_CXX", "g++")

COMMON_FLAGS = """
    -std=c++17 -march=native -shared -fPIC -fvisibility=hidden -fno-plt -fno-exceptions -fno-strict-aliasing
    -fno-omit-frame-pointer -fno-math-errno -fcf-protection=none -pipe
"""
RUNTIME_FLAGS = "-O2 -flto -fno-semantic-interposition -U_FORTIFY_SOURCE -Wall -Wno-psabi"
# The sanitizers call the hooks in runtime/memory.cpp; their own libraries are not linked.
KERNEL_FLAGS = """
    -O1 -gdwarf-4 -g1 -fexpensive-optimizations -fno-finite-loops -fno-gnu-unique -fno-threadsafe-statics
    -ftrivial-auto-var-init=pattern -Wno-unknown-pragmas -Wno-psabi -Werror=return-type -fmax-errors=5
    -fsanitize=kernel-address,alignment,shift-exponent -fno-sanitize-recover=alignment,shift-exponent
    --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0
    -fno-sanitize-address-use-after-scope -nodefaultlibs
"""


class EmulatorError(Exception):
    """A kernel does not compile, or does what would be a fault, a hang or a race on a GPU."""


def available():
    """Beside a GPU the emulator runs only with CUFLASH_EMULATOR=1."""
    return shutil.which(COMPILER) is not None and (os.environ.get("CUFLASH_EMULATOR") == "1" or not _gpu.usable())


@functools.cache
def runtime():
    sources = sorted((HERE / "runtime").glob("*.cpp"))
    texts = [path.read_text() for path in (*sources, HERE / "runtime" / "runtime.h", HERE / "interface.h")]
    library = ctypes.CDLL(str(_build(RUNTIME_FLAGS, list(map(str, sources)), "", texts)), ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


def kernel(program, architecture):
    """The path of a shared object whose `emulator_entry` runs one thread of `program`."""
    source = program.source((HERE, SOURCES))
    # Architectures share one build unless the source tells them apart.
    if "__CUDA_ARCH__" in source:
        source = f"#define __CUDA_ARCH__ {10 * architecture}\n{source}"
    source += f"""#line 1 "entry"
extern "C" __attribute__((visibility("default"))) void emulator_entry(const {program.params.__name__}* params) {{
  {program.name}(*params);
}}
"""
    headers = [(HERE / name).read_text() for name in ("builtins.h", "interface.h")]
    inputs = ["-include", str(HERE / "builtins.h"), "-x", "c++", "-", "-lm", "-lc", "-lgcc"]
    return _build(KERNEL_FLAGS, inputs, source, headers)


def with_source_lines(message, path):
    """Replaces the runtime's offsets into a shared object with the files and lines that they came from."""

    def describe(offsets):
        command = ["addr2line", "--inlines", "-e", str(path), *offsets[0].replace("@", "0x").split()]
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return "".join(f"\n    {place}" for place in re.findall(r"\w+/\w+\.cuh?:\d+", lines))

    return re.sub(r"( @[0-9a-f]+)+", describe, message)


@functools.cache
def _host():
    """The compiler's version and what `-march=native` means here: a cache may be shared between machines."""
    command = [COMPILER, "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    return sorted(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines())


def _build(flags, inputs, source, dependencies):
    flags = (COMMON_FLAGS + flags).split()
    digest = hashlib.sha256(repr((flags, source, dependencies, _host())).encode()).hexdigest()
    path = compiler._cache_directory() / "emulator" / f"{digest[:40]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            built = Path(directory) / path.name
            command = [COMPILER, *flags, *inputs, "-o", str(built)]
            result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if result.returncode:
                raise EmulatorError(f"{COMPILER} failed:\n{result.stderr}")
            built.replace(path)
    return path
