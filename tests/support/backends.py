"""Every way in which this machine can run cuflash, behind one interface: NumPy arrays in and out.

A GPU sees each array with the strides and the alignment that it has on the host, so a small option given as a NumPy
array lives on the device, and one given as a Python number or list on the host. Results and workspace start as NaN.
"""

import ctypes
import functools
from unittest import mock

import emulator
import hypothesis
import numpy as np

import cuflash
from cuflash import _cpu, _gpu, _values
from cuflash._host import written_arrays
from cuflash._problem import ArraySpec
from cuflash._validate import validate
from support import accuracy
from support.storage import poisoned
from support.variants import (
    CACHE_PLAIN,
    CAPPED_FP8,
    FP8_AFTER_LEADS,
    LARGE_BUSY_FP8,
    LARGE_CAPPED_FP8,
    LARGE_FP8,
    LARGE_SLOPED_FP8,
    MIXED,
    PLAIN,
    SMALL_FP8,
    WIDE,
    WIDE_PLAIN,
    dtype_named,
)

OLDER_CARDS = {75: 65_536, 80: 166_912, 86: 101_376}  # the bytes of shared memory that a block may have


class Backend:
    """`family` is the value of `backend=`."""

    on_gpu = False
    emulated = False
    example_share = 0.5  # of the Hypothesis profile's examples

    def __init__(self, name, family):
        self.name, self.family = name, family

    def __repr__(self):
        return self.name

    def runs(self, variant):
        """Whether a test of `variant` is for this backend. `None` stands for a test that names no variant."""
        if variant is None or self.family != "hopper":
            return True
        return variant.dtype in ("float16", "bfloat16") and max(variant.head_size, variant.value_size) <= 256

    def attention(self, *arrays, **options):
        return self._call(cuflash.attention, arrays, options | {"backend": self.family})

    def attention_backward(self, *arrays, **options):
        return self._call(cuflash.attention_backward, arrays, options | {"backend": self.family})

    def decode(self, *arrays, **options):
        return self._call(cuflash.decode, arrays, options | {"backend": self.family})

    def append(self, *arrays, **options):
        """Changes the NumPy caches."""
        self._call(cuflash.append, arrays, options | {"backend": self.family})

    def merge(self, outs, lses, **options):
        return self._call(cuflash.merge, (tuple(outs), tuple(lses)), options | {"backend": self.family})

    def results(self, *arrays, **options):
        return accuracy.results(self.attention, self.attention_backward, *arrays, **options)

    def _call(self, function, arrays, options):
        return function(*arrays, **options)


class CuPyBackend(Backend):
    """The public functions on CuPy arrays."""

    on_gpu = True
    example_share = 1.0

    def _call(self, function, arrays, options):
        import cupy

        moved, copies = to_cupy(arrays), {name: to_cupy(value) for name, value in options.items()}
        with cupy.cuda.using_allocator(_allocate_poisoned):
            result = function(*moved, **copies)
        if function is cuflash.append:
            return _copy_back(moved[:2], arrays[:2])
        if "out" in options:
            _copy_back([copies["out"]], [options["out"]])
        return to_numpy(result)


class Direct(Backend):
    """Takes a framework's place beneath the public functions, and hands the problem to `execute`.

    Like a GPU call, it reads no value of an array, so lengths that are out of range get through.
    """

    def _call(self, function, arrays, options):
        with mock.patch(f"{function.__module__}.framework_of", lambda *first: self):
            return function(*arrays, **options)

    def call(self, arrays, settings):
        on_host = {name for name, value in arrays.items() if not isinstance(value, np.ndarray)}
        arrays = {name: _values.host_values(name, x) if name in on_host else x for name, x in arrays.items()}
        validated = validate({name: _spec(x, name in on_host) for name, x in arrays.items()}, settings)
        results = {name: poisoned(spec.shape, dtype_named(spec.dtype)) for name, spec in validated.results.items()}
        self.execute(validated.problem, validated.views(arrays | results))
        return arrays | results if "dout" not in arrays else results

    def execute(self, problem, views):
        _cpu.run(problem, views)


class OtherCard(Direct):
    """The kernels of a card that differs from this one in the given attributes of `Device`."""

    on_gpu = True
    example_share = 0.4

    def __init__(self, name, family, variants, multiprocessors=None, **card):
        super().__init__(name, family)
        self._variants, self._multiprocessors, self._card = variants, multiprocessors, card

    def runs(self, variant):
        return variant in self._variants and super().runs(variant)

    @functools.cached_property
    def device(self):
        device = _gpu.Device(0, **self._card)
        device.multiprocessors = self._multiprocessors or device.multiprocessors
        return device

    def execute(self, problem, views):
        plan, specs = _gpu.plan(problem, self.device), problem.arrays.values()
        copies = [view if spec.on_host else to_cupy(view) for spec, view in zip(specs, views, strict=True)]
        values = [copy if spec.on_host else copy.data.ptr for spec, copy in zip(specs, copies, strict=True)]
        workspace = _allocate_poisoned(plan.workspace_bytes)
        plan.launch(values, workspace.ptr, 0)
        written = [index for index, name in enumerate(problem.arrays) if name in written_arrays(problem)]
        _copy_back([copies[index] for index in written], [views[index] for index in written])


class Emulated(Direct):
    """The kernels' own source, compiled for the host."""

    emulated = True

    def __init__(self, family, architecture=90):
        super().__init__(f"{family}_emulated", family)
        self._architecture = architecture

    def runs(self, variant):
        long = hypothesis.settings().max_examples >= hypothesis.settings.get_profile("long").max_examples
        return (long or variant not in WIDE) and super().runs(variant)

    @property
    def device(self):
        return emulator.default_device(self._architecture)

    def execute(self, problem, views):
        emulator.run(problem, views, self.device)


CPU = Backend("cpu", "cpu")


def unchecked(backend):
    """The backend, without the checks that the public functions make of values on the host."""
    return Direct("cpu", "cpu") if backend is CPU else backend


@functools.cache
def available():
    on_host = [CPU, Emulated("hopper"), Emulated("portable")] if emulator.available() else [CPU]
    if not _gpu.usable():
        return on_host
    card = _gpu.device(0)
    families = ["hopper", "portable"] if card.architecture == 90 else ["portable"]
    others = [
        OtherCard(f"portable_sm{number}", "portable", PLAIN + CACHE_PLAIN, architecture=number, shared_bytes=size)
        for number, size in OLDER_CARDS.items()
        if number < card.architecture and size <= card.shared_bytes
    ]
    if card.architecture == 90:  # Small cases fill a small card, and so take any tiling and either way backward.
        small = [*PLAIN, *WIDE_PLAIN, *CACHE_PLAIN, MIXED, SMALL_FP8, CAPPED_FP8, LARGE_FP8]
        small += [LARGE_CAPPED_FP8, LARGE_BUSY_FP8, LARGE_SLOPED_FP8, *FP8_AFTER_LEADS]
        others.append(OtherCard("hopper_small", "hopper", small, multiprocessors=2))
    return [*on_host, *(CuPyBackend(family, family) for family in families), *others]


def to_cupy(value):
    """Copies the whole span of memory that an array covers, to an address with the same alignment."""
    import cupy

    if isinstance(value, tuple):
        return tuple(map(to_cupy, value))
    if not isinstance(value, np.ndarray):
        return value
    if value.size == 0:
        return cupy.empty(value.shape, value.dtype)
    low, high = _values.extent(_spec(value))
    address = value.ctypes.data + low
    # One copy that does not wait: many processes share the card, and each wait is for a turn on it.
    padded = np.full(high - low + 512, 0xFF, np.uint8)
    ctypes.memmove(padded.ctypes.data + address % 256, address, high - low)
    memory = cupy.cuda.alloc(padded.size)
    memory.copy_from_host_async(padded.ctypes.data, padded.size)  # pageable memory has been read when this returns
    memory = memory + address % 256
    return cupy.ndarray(value.shape, value.dtype, memory + -low, value.strides)


def to_numpy(value):
    if isinstance(value, cuflash.Gradients):
        return cuflash.Gradients(**{name: to_numpy(getattr(value, name)) for name in accuracy.GRADIENTS})
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    # As integers, because CuPy's own copy kernels need the toolkit's headers for 16-bit floats.
    return None if value is None else value.view(f"u{value.itemsize}").get().view(value.dtype)


def _copy_back(copies, arrays):
    """Every byte that changed in the arrays' spans, so that a write between the elements shows. Spans may overlap."""
    changes = []
    for copy, array in zip(copies, arrays, strict=True):
        if array.size:
            low, high = _values.extent(_spec(array))
            span = _values.view_at(array.ctypes.data + low, ArraySpec.compact((high - low,), "uint8"), readonly=False)
            after = np.empty_like(span)
            (copy.data + low).copy_to_host(ctypes.c_void_p(after.ctypes.data), high - low)
            changes.append((span, after, after != span))
    for span, after, changed in changes:
        np.copyto(span, after, where=changed)


def _allocate_poisoned(size):
    import cupy

    memory = cupy.get_default_memory_pool().malloc(size)
    memory.memset_async(0xFF, size)
    return memory


def _spec(array, on_host=False):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return ArraySpec(array.shape, strides, array.dtype.name, on_host or array.ctypes.data % 16 == 0, on_host)
