"""NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuflash._arrays import Arrays
from cuflash._arrays._adapter import Adapter, Signature
from cuflash._host import numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._values import SMALL_OPTIONS, host_values


class NumPyAdapter(Adapter):
    name = "NumPy"
    array_type: type = np.ndarray
    prefers_gpu = True

    def adopt(self, arrays: Arrays) -> None:
        """An option in NumPy is on the host, so its integers may have any width, though it is also on q's device."""
        super().adopt(arrays)
        for name, value in arrays.items():
            kind = value.dtype.kind if SMALL_OPTIONS.get(name) == "int64" else None
            if kind == "u" or (kind == "i" and value.itemsize < 4):
                arrays[name] = host_values(name, value)

    def on_gpu(self, array: Any) -> bool:
        return False

    def locate(self, array: Any) -> tuple[Signature, int]:
        address = self.address(array)
        return (array.shape, array.strides, array.dtype, address % 16), address

    def describe(self, name: str, signature: Signature) -> tuple[ArraySpec, int | None]:
        shape, byte_strides, dtype, misalignment = signature
        # A field of a structured array may have strides of no whole number of elements. Rounding them does no
        # harm, since host arrays are read through NumPy's own views.
        strides = tuple(stride // max(dtype.itemsize, 1) or int(stride > 0) for stride in byte_strides)
        return ArraySpec(shape, strides, dtype.name, aligned=misalignment == 0), None

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def allocator(self, spec: ArraySpec, ordinal: int | None) -> Callable[[], Any]:
        return functools.partial(np.empty, spec.shape, numpy_dtype(spec.dtype))

    def to_host(self, array: Any) -> NDArray[Any]:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("a NumPy masked array would lose its mask; give a plain array, and hide keys with mask=")
        return np.asarray(array)

    def will_write(self, name: str, array: Any) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} must be writeable, got a read-only array")


FRAMEWORK = NumPyAdapter()
