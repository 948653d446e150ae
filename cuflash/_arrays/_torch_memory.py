"""Runs a call on the memory of torch tensors, below autograd and the compiler.

A small call's host time has to match that of torch's own attention, which is C++. So this borrows the private helpers
with which compiled torch code compares tensors, allocates and finds its stream; the public ones take twice the time.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cuflash import _call
from cuflash._arrays import Arrays
from cuflash._arrays._adapter import Adapter, Signature
from cuflash._host import numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import label

# Every module for torch imports this one first. The tag is the newest thing that they use.
if not hasattr(torch.Tag, "needs_exact_strides"):
    raise ImportError(f"cuflash needs torch 2.8 or newer, got {torch.__version__}")

NO_MEMORY = (
    "tensors must be dense and have memory of their own, unlike sparse, nested and distributed ones or those inside "
    "torch.func transforms"
)
_SHORTCUTS_PER_KEY = 4

_Tensor, _guards = torch.Tensor, torch._C._dynamo.guards
_data_ptr, _is_nested = torch.Tensor.data_ptr, operator.attrgetter("is_nested")
_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)


class NoStorageError(TypeError):
    """Raised before anything is written, so the call may be tried another way."""


class TorchAdapter(Adapter):
    name = "torch"
    array_type: type = torch.Tensor
    mirrors_strides = True  # or autograd would copy each gradient into its input's layout

    def host_option(self, array: Any) -> NDArray[Any] | None:
        constant = not (array.requires_grad and torch.is_grad_enabled())
        return self.to_host(array) if array.is_cpu and constant else None

    def on_gpu(self, array: Any) -> bool:
        return not array.is_cpu

    def locate(self, array: Any) -> tuple[Signature, int]:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise NoStorageError(NO_MEMORY) from error
        # A view of a wrapper subclass gives its offset from null as its address.
        null = 0 if type(array) is _Tensor else array.storage_offset() * array.itemsize
        if address == null and array.numel() and not array.is_meta:
            raise NoStorageError(NO_MEMORY)
        return (array.shape, strides, array.dtype, array.device, address % 16, array.is_neg()), address

    def describe(self, name: str, signature: Signature) -> tuple[ArraySpec, int | None]:
        shape, strides, dtype, device, misalignment, negated = signature
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{label(name)} must be on the CPU or a CUDA device, got {device}")
        if torch.jit.is_tracing():
            raise NotImplementedError("torch.jit.trace cannot record cuflash's kernels")
        if negated:
            raise ValueError(f"{label(name)} is a lazily negated view; call .resolve_neg() on it")
        spec = ArraySpec(tuple(shape), strides, str(dtype).removeprefix("torch."), aligned=misalignment == 0)
        return spec, device.index if device.type == "cuda" else None

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment, unused-ignore]
    stream = staticmethod(_raw_stream)  # type: ignore[assignment, unused-ignore]

    def allocator(self, spec: ArraySpec, ordinal: int | None) -> Callable[[], Any]:
        shape, strides, dtype = tuple(map(int, spec.shape)), tuple(map(int, spec.strides)), getattr(torch, spec.dtype)
        if ordinal is None:
            return functools.partial(_guards._empty_strided_cpu, shape, strides, dtype)
        anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=f"cuda:{ordinal}")
        here, current_device = _guards._empty_strided_cuda, torch._C._cuda_getDevice
        return lambda: here(shape, strides, dtype) if current_device() == ordinal else anywhere()

    def to_host(self, array: Any) -> NDArray[Any]:
        tensor = array.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(numpy_dtype("bfloat16"))
        return np.asarray((tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).numpy())

    def assign(self, array: Any, values: NDArray[Any]) -> None:
        array.detach().copy_(torch.from_numpy(values.view(f"i{values.itemsize}")).view(array.dtype))

    def will_write(self, name: str, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


ADAPTER = TorchAdapter()


def run(arrays: Arrays, settings: Settings) -> Arrays:
    """A call on ordinary, aligned tensors leaves a shortcut for the next one on tensors just like them."""
    tensors = arrays.values()
    try:
        addresses = [*map(_data_ptr, tensors)]
    except (TypeError, RuntimeError):
        return ADAPTER.call(arrays, settings)
    # A guard would abort the process on a nested tensor.
    if math.gcd(16, *addresses) != 16 or 0 in addresses or any(map(_is_nested, tensors)):
        return ADAPTER.call(arrays, settings)
    shortcuts = _shortcuts(settings, next(iter(tensors)).numel(), *arrays)
    for matches, call in shortcuts:
        if matches(*tensors):
            return call.run(arrays, addresses)

    ADAPTER.adopt(arrays)
    call, values = _call.prepared(ADAPTER, arrays, settings)
    if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        shortcuts[:] = [(_matcher(*tensors), call), *shortcuts[: _SHORTCUTS_PER_KEY - 1]]
    return call.run(arrays, values)


@functools.lru_cache(maxsize=256)
def _shortcuts(*key: Any) -> list[tuple[Callable[..., bool], _call.Call]]:
    """The latest calls with this key, each with a test for the tensors that it serves."""
    return []


def _matcher(*tensors: Any) -> Callable[..., bool]:
    """Whether other tensors have the type, shape, strides, dtype, device and dispatch keys of these."""
    if len({*map(id, tensors)}) < len(tensors):  # One guard refuses to see a tensor twice.
        matchers = [*map(_matcher, tensors)]
        return lambda *others: all(one(other) for one, other in zip(matchers, others, strict=True))
    sizes, strides = [[*tensor.shape] for tensor in tensors], [[*tensor.stride()] for tensor in tensors]
    guard = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    matches: Callable[..., bool] = guard.check
    return matches
