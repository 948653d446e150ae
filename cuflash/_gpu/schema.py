"""Kernel parameters are declared once, as ctypes structures; this prints them as C++."""

import ctypes
from typing import Any

_SCALARS: dict[Any, str] = {
    ctypes.c_int32: "int",
    ctypes.c_uint32: "u32",
    ctypes.c_int64: "i64",
    ctypes.c_uint64: "u64",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_void_p: "void*",
}


class TensorMap(ctypes.Structure):
    """Declared in `ptx/types.cuh`. It must lie on a multiple of 64 bytes, so maps come first in a structure."""

    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def declare(structure: type[ctypes.Structure]) -> str:
    """The definition of `structure`, after those of the structures inside it."""
    definitions: dict[type, str] = {}

    def visit(current: Any) -> None:
        members = []
        for name, kind in current._fields_:
            extents = ""
            while issubclass(kind, ctypes.Array):
                extents, kind = f"{extents}[{kind._length_}]", kind._type_
            if kind not in _SCALARS and kind is not TensorMap:
                visit(kind)
            members.append(f"  {_SCALARS.get(kind, kind.__name__)} {name}{extents};\n")
        definitions.setdefault(current, f"struct {current.__name__} {{\n{''.join(members)}}};\n")

    visit(structure)
    return "".join(definitions.values())
