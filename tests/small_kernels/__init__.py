"""Small kernels for tests, and one way to launch them on a GPU or on the emulator."""

import ctypes
from pathlib import Path

import emulator
import numpy as np

from cuflash._gpu import schema
from cuflash._gpu.driver import TensorMapLayout
from cuflash._gpu.source import SOURCES, Program


class Params(ctypes.Structure):
    _fields_ = (("maps", schema.TensorMap * 4), ("arrays", ctypes.c_void_p * 4), ("numbers", ctypes.c_int32 * 8))


class SmallProgram(Program):
    """A kernel in the `kernels` beside this file."""

    def source(self, roots=(SOURCES,)):
        return super().source((*roots, Path(__file__).parent))


def program(name, threads, shared_bytes=0, cluster_blocks=1, **constants):
    widths = frozenset([constants["columns"]] if "columns" in constants else [])
    return SmallProgram(name, Params, constants, threads, shared_bytes, widths, cluster_blocks=cluster_blocks)


def tiled(array, box):
    """An entry of `maps` for a compact array of up to five axes; `box` is innermost first."""
    array = array.reshape((1,) * (5 - array.ndim) + array.shape)
    return array, TensorMapLayout(array.shape[::-1], array.strides[-2::-1], (*box, 1, 1, 1, 1)[:5]), 0


def launch(device, kernel, arrays, numbers=(), maps=(), blocks=1):
    """Returns `arrays` as the kernel leaves them. A map is an array, a layout, and its base's offset in bytes."""
    emulated = isinstance(device, emulator.EmulatedDevice)
    hosts = [np.ascontiguousarray(array) for array in (*arrays, *(array for array, _, _ in maps))]
    if emulated:
        copies = [emulator.upload(array, writable=array.flags.writeable) for array in hosts]
        addresses = [copy.ctypes.data for copy in copies]
    else:
        import cupy

        copies = [cupy.asarray(array.view(np.uint8)) for array in hosts]
        addresses = [copy.data.ptr for copy in copies]
    params = Params.from_buffer(emulator.allocate(ctypes.sizeof(Params) + 64))
    params.arrays[: len(arrays)] = addresses[: len(arrays)]
    params.numbers[: len(numbers)] = numbers
    pointer = ctypes.c_void_p(ctypes.addressof(params))
    previous = device.enter()
    try:
        for index, (_, layout, offset) in enumerate(maps):
            device.tensor_map(ctypes.addressof(params.maps[index]), layout)(addresses[len(arrays) + index] + offset)
        device.load(kernel)(blocks, ctypes.addressof(pointer), 0)
    finally:
        device.leave(previous)
    return [copy if emulated else copy.get().view(array.dtype) for copy, array in zip(copies, arrays, strict=False)]
