"""Reads DLPack capsules. The structures are those of `dlpack.h`."""

import ctypes
from typing import Any, NamedTuple

from cuflash._problem import ITEM_BYTES, ArraySpec
from cuflash._validate.common import CACHES

HOST_DEVICES = (1, 3)  # plain and pinned memory
CUDA_DEVICES = (2, 13)  # device and managed memory
BFLOAT_CODE = 4
_KINDS = {0: "int", 1: "uint", 2: "float", BFLOAT_CODE: "bfloat", 5: "complex", 6: "bool"}
_E4M3_CODE = 10
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: the attributes of `ctypes.pythonapi` are shared with every other library.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    """The memory stays valid while `capsule` lives. It is never marked as used, so it frees the tensor itself."""

    capsule: Any
    address: int
    spec: ArraySpec
    writeable: bool
    fp8: bool  # e4m3, which `spec` calls uint8


def borrow(name: str, array: Any, stream: int | None) -> Borrowed:
    """The producer orders its pending work before `stream`, which is in DLPack's numbering."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = open_capsule(name, capsule)
    fp8 = tensor.code == _E4M3_CODE and name in CACHES
    dtype = "bool" if (tensor.code, tensor.bits) == (6, 8) else f"{_KINDS.get(tensor.code, 'other')}{tensor.bits}"
    dtype = "uint8" if fp8 else dtype
    if dtype not in ITEM_BYTES or tensor.lanes != 1:
        raise TypeError(f"{name} must have a bool, integer or float dtype, got DLPack's {dtype} x {tensor.lanes}")
    spec = ArraySpec.compact(tuple(tensor.shape[axis] for axis in range(tensor.ndim)), dtype)
    if tensor.strides:
        # CuPy has exported negative strides divided as if unsigned. In bytes, they wrap back.
        size = ITEM_BYTES[dtype]
        strides = (ctypes.c_int64(tensor.strides[axis] * size).value // size for axis in range(tensor.ndim))
        spec = spec._replace(strides=tuple(strides))
    return Borrowed(capsule, (tensor.data or 0) + tensor.byte_offset, spec, not flags & (_READ_ONLY | _COPIED), fp8)


def open_capsule(name: str, capsule: Any) -> tuple[_Tensor, int]:
    """The tensor, which lives as long as the capsule, and its flags."""
    kind = _name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if kind == b"dltensor":
        return _Tensor.from_address(_pointer(capsule, kind)), 0
    if kind != b"dltensor_versioned":
        raise TypeError(f"{name}.__dlpack__() must return an unused DLPack capsule, got {capsule!r}")
    managed = _Versioned.from_address(_pointer(capsule, kind))
    if managed.major != 1:
        raise TypeError(f"{name} must speak DLPack 1, got version {managed.major}.{managed.minor}")
    return managed.tensor, managed.flags
