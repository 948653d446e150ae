"""Finds the framework that an array belongs to. One is touched only if the caller has imported it."""

import importlib
import sys
from typing import Any, Protocol

from numpy.typing import NDArray

from cuflash._settings import Settings, show, torch_is_compiling
from cuflash._validate import label
from cuflash._values import SMALL_OPTIONS, host_values

Arrays = dict[str, Any]


class Framework(Protocol):
    name: str

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        """The results of `settings.operation`; of its backward pass if `arrays` has `dout`. It may change the dict.

        The first of `arrays` is this framework's own, and tells the device.
        """

    def host_option(self, array: Any) -> NDArray[Any] | None:
        """The values of an array, if it is a constant in host memory."""


_BUILT_IN = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}
_by_type: dict[type, Framework] = {}


def register(array_type: type, framework: Framework) -> None:
    """Hands calls whose first array has exactly this type to `framework`."""
    _by_type[array_type] = framework


def framework_of(first: Any, name: str = "q") -> Framework:
    if torch_is_compiling() and isinstance(first, sys.modules["torch"].Tensor):
        from cuflash._arrays._torch import FRAMEWORK

        return FRAMEWORK
    framework = _by_type.get(type(first)) or find(first)
    if framework is None:
        raise TypeError(f"{name} must be a CuPy, NumPy, torch, JAX or other DLPack array, got {show(first)}")
    return framework


def find(value: Any) -> Framework | None:
    if type(value) in _by_type:
        return _by_type[type(value)]
    for module, array_type in _BUILT_IN.items():
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            register(type(value), _load(module))
            return _by_type[type(value)]
    return _load("dlpack") if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__") else None


def foreign_option(name: str, value: Any, framework: Framework, arrays: Arrays) -> NDArray[Any]:
    """An argument that is no array of the call's framework and device. Only a small option on the host may be that."""
    other = None if type(value) in (int, list) else find(value)
    if name not in SMALL_OPTIONS:
        got = f"a {other.name} array; frameworks cannot be mixed" if other else show(value)
        raise TypeError(f"{label(name)} must be a {framework.name} array, as {_first(arrays)} is, got {got}")
    if other is None:
        return host_values(name, value)
    values = other.host_option(value)
    if values is None:
        raise TypeError(
            f"{label(name)} must be a {framework.name} array on {_first(arrays)}'s device, or a constant on the "
            f"host; got a {other.name} array that is on another device or is being differentiated"
        )
    return host_values(name, values)


def _first(arrays: Arrays) -> str:
    return label(next(iter(arrays)))


def _load(module: str) -> Framework:
    framework: Framework = importlib.import_module(f"{__name__}._{module}").FRAMEWORK
    return framework
