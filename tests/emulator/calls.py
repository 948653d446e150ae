"""Attention on an emulated device, with NumPy arrays in and out. Results and workspace start as NaN."""

import functools

import numpy as np

import cuflash
from cuflash import _arrays, _gpu
from cuflash._arrays._numpy import NumPyAdapter
from cuflash._host import numpy_dtype, written_arrays

from .device import EmulatedDevice, allocate, empty, upload


@functools.cache
def default_device(architecture=90):
    return EmulatedDevice(architecture)


def attention(*arrays, device=None, **options):
    """`cuflash.attention`. An option given as a NumPy array lives on the device, a number or a list on the host."""
    return _call(cuflash.attention, device, arrays, options)


def attention_backward(*arrays, device=None, **options):
    return _call(cuflash.attention_backward, device, arrays, options)


def decode(*arrays, device=None, **options):
    return _call(cuflash.decode, device, arrays, options)


def append(*arrays, device=None, **options):
    """Gives the device's caches, and leaves the host's alone."""
    return _call(cuflash.append, device, arrays, options)


def run(problem, views, device=None):
    """Like `cuflash._cpu.run`."""
    plan = _gpu.plan(problem, device or default_device())
    written = written_arrays(problem)
    specs, views = problem.arrays, dict(zip(problem.arrays, views, strict=True))
    copies = {name: upload(view, writable=name in written) for name, view in views.items() if not specs[name].on_host}
    workspace = allocate(plan.workspace_bytes)
    plan.launch(
        [copies[name].ctypes.data if name in copies else views[name] for name in specs], workspace.ctypes.data, 0
    )
    for name in copies.keys() & written:
        views[name][...] = copies[name]


class _Adapter(NumPyAdapter):
    """Presents emulated memory to the public functions as a framework with arrays on a GPU."""

    name = "emulator"

    def __init__(self, device):
        self._device = device
        self.array_type = type("DeviceArray", (np.ndarray,), {})
        _arrays.register(self.array_type, self)

    def on_gpu(self, array):
        return True

    def describe(self, name, signature):
        return super().describe(name, signature)[0], 0

    def allocator(self, spec, ordinal):
        return functools.partial(empty, spec.shape, numpy_dtype(spec.dtype))

    def device(self, ordinal):
        return self._device

    def stream(self, ordinal):
        return 0

    def assign(self, array, values):
        array[...] = values


_adapter_of = functools.cache(_Adapter)


def _call(function, device, arrays, options):
    array_type = _adapter_of(device or default_device()).array_type

    def to_device(value, writable=False):
        if isinstance(value, tuple):
            return tuple(map(to_device, value))
        return upload(value, writable=writable).view(array_type) if isinstance(value, np.ndarray) else value

    moved = {name: to_device(value, name == "out") for name, value in options.items()}
    results = function(*(to_device(x, function is cuflash.append and i < 2) for i, x in enumerate(arrays)), **moved)
    if function in (cuflash.attention, cuflash.decode) and (out := options.get("out")) is not None:
        out[...] = moved["out"]
        return (out, results[1]) if isinstance(results, tuple) else out
    return results
