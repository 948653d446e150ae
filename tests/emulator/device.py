"""A stand-in for `cuflash._gpu.Device`, and the memory that its kernels may touch."""

import ctypes
import mmap
import os
import struct
import threading
import weakref

import numpy as np

from . import build
from .build import EmulatorError

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
PARAMS_LIMIT = 4096
TENSOR_MAP_TAG = b"ensormap"

# The runtime's state is global.
_lock = threading.Lock()
# For each live allocation's address: its size, and whether kernels may write to it.
_ranges = {}


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "params", "ranges")),
        *((name, ctypes.c_uint32) for name in ("range_count", "blocks", "cluster_blocks", "threads", "shared_bytes")),
        *((name, ctypes.c_uint32) for name in ("seed", "seconds")),
    )


def allocate(size, *, writable=True, misalignment=0):
    """Bytes that kernels may access for as long as they live, poisoned so as to be NaN in every float type."""
    # Mapped memory has high addresses, as a GPU's does, which leaves room for a tensor map's base before it.
    pages = mmap.mmap(-1, misalignment + size + 1, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(pages, np.uint8, size, misalignment)
    memory.fill(0xFF)
    _ranges[memory.ctypes.data] = (size, writable)
    weakref.finalize(memory, _ranges.pop, memory.ctypes.data)
    return memory


def empty(shape, dtype):
    return np.ndarray(shape, dtype, allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize))


def upload(array, *, writable=False):
    """A copy that kernels may access, with the same strides and alignment. The gaps between elements are poisoned."""
    if not array.size:
        return empty(array.shape, array.dtype)
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    memory = allocate(size, writable=writable, misalignment=(array.ctypes.data - before) % 256)
    copy = np.ndarray(array.shape, array.dtype, memory, before, array.strides)
    copy[...] = array
    return copy


def withhold(copy, rows):
    """Kernels may no longer access these last rows of a compact array that `upload` gave."""
    size, writable = _ranges[copy.ctypes.data]
    _ranges[copy.ctypes.data] = size - rows * copy.strides[0], writable


class EmulatedDevice:
    """Launches run to their end on the calling thread. Each takes the next `seed` for its order of warps and blocks."""

    ordinal = 0

    def __init__(self, architecture=90, shared_bytes=None, multiprocessors=3, seed=None, seconds=60):
        self.architecture = architecture
        self.shared_bytes = shared_bytes or SHARED_KIB[architecture] * 1024
        self.multiprocessors = multiprocessors
        self.l2_bytes = 1 << 18
        self.seed = int(os.environ.get("CUFLASH_EMULATOR_SEED", "0")) if seed is None else seed
        self.seconds = seconds  # of processor time, after which a launch counts as hung
        self._kernels = {}

    def enter(self):
        return 0

    def leave(self, previous):
        pass

    def capturing(self, stream):
        return False

    def ticket_counter(self, stream):
        return 0

    def preload(self, programs):
        """g++ builds only what runs."""

    def load(self, program):
        key = repr(program)
        if key not in self._kernels:
            self._kernels[key] = self._load(program)
        return self._kernels[key]

    def tensor_map(self, destination, layout):
        extents, strides, box = layout
        _require(destination % 64 == 0, "a tensor map lies on a multiple of 64 bytes", destination)
        _require((len(extents), len(strides), len(box)) == (5, 4, 5), "a tensor map has five axes", layout)
        _require(all(0 < extent <= 2**32 for extent in extents), "extents are 1 to 2**32", layout)
        _require(all(0 <= stride < 2**40 for stride in strides), "strides are 0 to 2**40 - 1", layout)
        _require(all(stride % 16 == 0 for stride in strides), "strides are multiples of 16 bytes", layout)
        _require(all(0 < extent <= 256 for extent in box), "a box's extents are 1 to 256", layout)
        _require(box[0] == 64, "a box's rows fill the 128-byte swizzle", layout)
        encoded = struct.pack("8sQ5Q4Q5I", TENSOR_MAP_TAG, 0, *extents, *strides, *box)
        ctypes.memmove(destination, encoded, len(encoded))

        def point_at(address):
            _require(0 < address < 2**57 and address % 16 == 0, "a tensor map's base is a multiple of 16", address)
            ctypes.c_uint64.from_address(destination + 8).value = address

        return point_at

    def _load(self, program):
        cluster_blocks, threads, shared_bytes = program.cluster_blocks, program.threads, program.shared_bytes
        params_bytes = -(-ctypes.sizeof(program.params) // 64) * 64
        _require(threads in range(32, 1025, 32), "a block is 1 to 32 whole warps", threads)
        _require(shared_bytes <= self.shared_bytes, f"a block has {self.shared_bytes} shared bytes", shared_bytes)
        _require(params_bytes <= PARAMS_LIMIT, f"parameters take at most {PARAMS_LIMIT} bytes", params_bytes)
        if cluster_blocks != 1:
            _require(self.architecture >= 90, "clusters need architecture 90 or later", self.architecture)
            if cluster_blocks != 2 or threads > 512:
                raise EmulatorError(
                    f"An emulated cluster is 2 blocks of at most 512 threads, not {cluster_blocks} of {threads}"
                )
        runtime = build.runtime()
        path = build.kernel(program, self.architecture)
        entry = ctypes.cast(ctypes.CDLL(str(path)).emulator_entry, ctypes.c_void_p)

        def launch(blocks, params_pointer, stream):
            _require(0 < blocks < 2**31, "a grid has 1 to 2**31 - 1 blocks", blocks)
            _require(blocks % cluster_blocks == 0, f"a grid is whole clusters of {cluster_blocks} blocks", blocks)
            params = allocate(params_bytes, writable=False)
            source = ctypes.c_void_p.from_address(params_pointer)
            ctypes.memmove(params.ctypes.data, source, ctypes.sizeof(program.params))
            with _lock:
                # The newest first: the runtime searches in order.
                ranges = np.array([(start, *rest) for start, rest in reversed(_ranges.copy().items())], np.uint64)
                seed, self.seed = self.seed, self.seed + 1
                addresses = entry, params.ctypes.data, ranges.ctypes.data
                sizes = len(ranges), blocks, cluster_blocks, threads, shared_bytes
                request = _Launch(*addresses, *sizes, seed, self.seconds)
                failure = runtime.emulator_launch(ctypes.byref(request))
            if failure:
                raise EmulatorError(f"{program.name}, seed {seed}: {build.with_source_lines(failure.decode(), path)}")

        return launch


def _require(condition, rule, value):
    if not condition:
        raise EmulatorError(f"The driver would refuse {value}: {rule}")
