"""Any other DLPack producer. Its arrays are viewed as NumPy's or CuPy's, and the call goes on as theirs."""

import collections
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuflash import _gpu
from cuflash._arrays import Arrays, _capsule, find, foreign_option, framework_of
from cuflash._host import numpy_dtype
from cuflash._settings import Settings
from cuflash._validate import label
from cuflash._validate.common import CACHES
from cuflash._values import extent, view_at


class DLPackFramework:
    name = "DLPack"

    def __init__(self) -> None:
        self._in_flight: collections.deque[tuple[Any, Arrays]] = collections.deque()
        self._lock = threading.Lock()

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        written = CACHES if settings.operation == "append" else () if "dout" in arrays else ("out",)
        first, views, fp8 = next(iter(arrays)), {}, False
        for name, value in arrays.items():
            if find(value) is self:
                if name in written and _wraps_jax(value):
                    raise TypeError(f"{name} wraps a JAX array, which cannot be written to; pass that array itself")
                borrowed, ordinal = _borrow(name, value)
                views[name], fp8 = _view(name, borrowed, ordinal, writes=name in written), fp8 or borrowed.fp8
            else:
                views[name] = self._neighbour(name, value, arrays)
        if fp8:  # CuPy has no such dtype, and bytes are taken for it if they come with a scale.
            views.setdefault("k_scale", 1.0)
        results = framework_of(views[first]).call(views, settings)
        if not isinstance(views[first], np.ndarray):
            self._hold_until_done(views[first].device, views)
        return {name: arrays[name] if name in arrays else _like(arrays[first], results[name]) for name in results}

    def host_option(self, array: Any) -> NDArray[Any] | None:
        on_host = array.__dlpack_device__()[0] in _capsule.HOST_DEVICES
        return np.asarray(_view("an option", *_borrow("an option", array), writes=False)) if on_host else None

    def _neighbour(self, name: str, value: Any, arrays: Arrays) -> Any:
        """A producer with no namespace gets NumPy or CuPy results, so it may hand those back."""
        framework = find(value)
        return value if framework and framework.name in ("NumPy", "CuPy") else foreign_option(name, value, self, arrays)

    def _hold_until_done(self, device: Any, views: Arrays) -> None:
        """The producer's allocator knows nothing of CuPy's stream, so its memory is let go only after the kernels."""
        import cupy

        with device, self._lock:
            stream = cupy.cuda.get_current_stream()
            if _gpu.device(device.id).capturing(stream.ptr):
                return  # A graph's inputs are the caller's to keep.
            while self._in_flight and self._in_flight[0][0].done:
                self._in_flight.popleft()
            self._in_flight.append((stream.record(cupy.cuda.Event(disable_timing=True)), views))


FRAMEWORK = DLPackFramework()


def _wraps_jax(array: Any) -> bool:
    """As Flax's variables do. JAX does not mark what it exports as read-only."""
    exporter = find(getattr(array.__dlpack__, "__self__", None))
    return hasattr(array, "__jax_array__") or (exporter is not None and exporter.name == "JAX")


def _borrow(name: str, array: Any) -> tuple[_capsule.Borrowed, int | None]:
    """The memory, and its GPU's ordinal."""
    kind, ordinal = array.__dlpack_device__()
    if kind not in (*_capsule.HOST_DEVICES, *_capsule.CUDA_DEVICES):
        raise ValueError(f"{label(name)} must be on the CPU or a CUDA device, got DLPack device type {int(kind)}")
    if kind in _capsule.HOST_DEVICES:
        return _capsule.borrow(label(name), array, None), None
    return _capsule.borrow(label(name), array, _stream(ordinal)), ordinal


def _view(name: str, borrowed: _capsule.Borrowed, ordinal: int | None, *, writes: bool) -> Any:
    capsule, address, spec, writeable, _ = borrowed
    if writes and not writeable:
        raise ValueError(f"{name} must be writeable, but its producer exports it as read-only or as a copy")
    dtype = numpy_dtype(spec.dtype)
    if ordinal is None:
        return view_at(address, spec, readonly=not writes, owner=capsule).view(dtype)

    import cupy

    low, high = extent(spec)
    with cupy.cuda.Device(ordinal):
        if low == high:
            return cupy.ndarray(spec.shape, dtype)
        memory = cupy.cuda.UnownedMemory(address + low, high - low, capsule, ordinal)
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        return cupy.ndarray(spec.shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides)


def _stream(ordinal: int) -> int:
    _gpu.device(ordinal)  # raises BackendError, with the fix, if CuPy is missing
    import cupy

    return int(cupy.cuda.get_current_stream(ordinal).ptr) or 1  # DLPack's name for the default stream


def _like(first: Any, result: Any) -> Any:
    if not hasattr(first, "__array_namespace__"):
        return result
    return first.__array_namespace__().from_dlpack(_BFloat16(result) if result.dtype.name == "bfloat16" else result)


class _BFloat16:
    """Exports bfloat16, which NumPy before 2.5 cannot, by relabelling a capsule of 16-bit integers."""

    def __init__(self, array: Any) -> None:
        self.bits = array.view(np.uint16)

    def __dlpack_device__(self) -> Any:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.bits.__dlpack__(**request)
        _capsule.open_capsule("the result", capsule)[0].code = _capsule.BFLOAT_CODE
        return capsule
