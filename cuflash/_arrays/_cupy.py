"""CuPy arrays."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from cuflash._arrays._adapter import Adapter, Signature
from cuflash._host import numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._validate import label


class CuPyAdapter(Adapter):
    name = "CuPy"
    array_type: type = cupy.ndarray

    def on_gpu(self, array: Any) -> bool:
        return True

    def locate(self, array: Any) -> tuple[Signature, int]:
        data = array.data
        address = data.ptr
        return (array.shape, array.strides, array.dtype, data.device_id, address % 16), address

    def describe(self, name: str, signature: Signature) -> tuple[ArraySpec, int | None]:
        shape, byte_strides, dtype, ordinal, misalignment = signature
        size = dtype.itemsize
        if size in (2, 4, 8) and any(offset % size for offset in (misalignment, *byte_strides)):
            raise ValueError(f"{label(name)} must have its elements on multiples of their {size} bytes; copy it first")
        strides = tuple(stride // size for stride in byte_strides)
        return ArraySpec(shape, strides, dtype.name, aligned=misalignment == 0), ordinal

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def allocator(self, spec: ArraySpec, ordinal: int | None) -> Callable[[], Any]:
        shape, dtype, current_ordinal = spec.shape, numpy_dtype(spec.dtype), cupy.cuda.runtime.getDevice

        def allocate() -> Any:
            if current_ordinal() == ordinal:
                return cupy.ndarray(shape, dtype)
            with cupy.cuda.Device(ordinal):
                return cupy.ndarray(shape, dtype)

        return allocate

    def workspace(self, size: int, ordinal: int) -> Callable[[], Any]:
        from_pool, device = super().workspace(size, ordinal), self.device(ordinal)

        def allocate() -> Any:
            if not device.capturing(self.stream(ordinal)):
                return from_pool()
            # CuPy's pool would hand the memory out again while the graph still uses it. This way the graph owns it.
            with cupy.cuda.Device(ordinal):
                return cupy.ndarray((size,), np.uint8, cupy.cuda.malloc_async(size))

        return allocate

    def stream(self, ordinal: int) -> int:
        handle: int = cupy.cuda.get_current_stream(ordinal).ptr
        return handle

    def to_host(self, array: Any) -> NDArray[Any]:
        with array.device:
            return np.asarray(_bits(array).get().view(array.dtype))

    def assign(self, array: Any, values: NDArray[Any]) -> None:
        with array.device:
            _bits(array)[...] = cupy.asarray(_bits(values))


def _bits(array: Any) -> Any:
    """CuPy copies integers with no header but its own, whereas bfloat16 needs the toolkit's."""
    return array.view(f"u{array.dtype.itemsize}")


FRAMEWORK = CuPyAdapter()
