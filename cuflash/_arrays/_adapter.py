"""What a framework has to tell about its arrays for a call to run on their memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from cuflash import _call, _gpu
from cuflash._arrays import Arrays, foreign_option
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._values import SMALL_OPTIONS

Signature = tuple[Any, ...]


class Adapter(ABC):
    """An ordinal is a GPU's number, or None for the CPU."""

    name: str
    array_type: type
    prefers_gpu = False  # whether backend="auto" sends attention on host memory to a GPU
    mirrors_strides = False  # whether gradients are laid out like their inputs; otherwise results are compact

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        self.adopt(arrays)
        return _call.run(self, arrays, settings)

    def adopt(self, arrays: Arrays) -> None:
        """Leaves only this framework's arrays, and the host values of small options."""
        native = self.array_type
        if len(arrays) == 3 and type(arrays.get("k")) is type(arrays.get("v")) is native:
            return
        on_gpu = self.on_gpu(next(iter(arrays.values())))
        for name, value in arrays.items():
            if not isinstance(value, native) or (on_gpu and name in SMALL_OPTIONS and not self.on_gpu(value)):
                arrays[name] = foreign_option(name, value, self, arrays)

    def host_option(self, array: Any) -> NDArray[Any] | None:
        return None if self.on_gpu(array) else self.to_host(array)

    @abstractmethod
    def on_gpu(self, array: Any) -> bool: ...

    @abstractmethod
    def locate(self, array: Any) -> tuple[Signature, int]:
        """A key that holds all that `describe` needs, and the first element's address. Every call pays for this."""

    @abstractmethod
    def describe(self, name: str, signature: Signature) -> tuple[ArraySpec, int | None]:
        """An array's spec, in its own axes, and its ordinal."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def allocator(self, spec: ArraySpec, ordinal: int | None) -> Callable[[], Any]:
        """A function that makes an uninitialised array, on a multiple of 16 bytes."""

    @abstractmethod
    def to_host(self, array: Any) -> NDArray[Any]:
        """A view of an array on the CPU; a copy of one on a GPU."""

    def will_write(self, name: str, array: Any) -> None:  # noqa: B027
        """Called before the caller's `out` or cache is written to."""

    # The rest concerns only arrays on a GPU.

    def device(self, ordinal: int) -> Any:
        return _gpu.device(ordinal)

    def stream(self, ordinal: int) -> int:
        """The handle of the framework's current stream."""
        raise NotImplementedError

    def workspace(self, size: int, ordinal: int) -> Callable[[], Any]:
        """A function that makes `size` bytes of scratch memory, which are let go right after the launch."""
        return self.allocator(ArraySpec.compact((size,), "uint8"), ordinal)

    def assign(self, array: Any, values: NDArray[Any]) -> None:
        raise NotImplementedError
