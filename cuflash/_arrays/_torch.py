"""torch tensors, with autograd and autocast."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from cuflash import _call
from cuflash._arrays import Arrays
from cuflash._arrays._adapter import Adapter, Signature
from cuflash._arrays._merge_gradient import merge_gradients
from cuflash._host import numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import label

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_NO_MEMORY = (
    "tensors must be dense and have memory of their own, unlike sparse, nested and distributed ones or those inside "
    "torch.func transforms"
)

_compiling = torch.compiler.is_dynamo_compiling
# torch's public spellings of these two take a quarter of a whole call's host time.
_any_autocast = torch._C._is_any_autocast_enabled
_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)


class TorchAdapter(Adapter):
    name = "torch"
    array_type: type = torch.Tensor
    mirrors_strides = True  # or autograd would copy each gradient into its input's layout

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        if _compiling():  # A graph break: torch.compile must not trace code that works on addresses.
            results: Arrays = torch.compiler.disable(self.call)(arrays, settings)
            return results
        if settings.operation != "attention":
            return _plain_cache_call(arrays, settings) or _cache_call(arrays, settings)
        if len(arrays) == 3 and (plain := _plain_call(arrays, settings)):
            return plain
        self.adopt(arrays)
        if _any_autocast():
            _autocast(arrays)
        if "dout" in arrays:
            return _backward(arrays, settings)
        if settings.dropout and "seed" not in arrays:
            # Drawn on the device, so that each replay of a CUDA graph draws again.
            arrays["seed"] = torch.empty((), dtype=torch.int64, device=arrays["q"].device).random_()
        if not _differentiated(arrays):
            return _call.run(self, arrays, settings)
        if "out" in arrays:
            raise ValueError("out= cannot be used while torch records gradients; drop it, or use torch.no_grad()")
        if getattr(arrays.get("alibi_slopes"), "requires_grad", False):
            raise ValueError("alibi_slopes gets no gradient, but it requires one; detach it, or learn a bias instead")
        out, lse = _Attention.apply(arrays, settings, *map(arrays.get, _DIFFERENTIABLE))
        return {"out": out, "lse": lse}

    def host_option(self, array: Any) -> NDArray[Any] | None:
        constant = not (array.requires_grad and torch.is_grad_enabled())
        return self.to_host(array) if array.is_cpu and constant else None

    def on_gpu(self, array: Any) -> bool:
        return not array.is_cpu

    def locate(self, array: Any) -> tuple[Signature, int]:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise TypeError(_NO_MEMORY) from error
        if not address and array.numel() and not array.is_meta:
            raise TypeError(_NO_MEMORY)
        negated = 1 not in strides and array.is_neg()  # `z.conj().imag`, whose strides are even
        return (array.shape, strides, array.dtype, array.device, address % 16, negated), address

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
        dtype, device = getattr(torch, spec.dtype), torch.device("cpu" if ordinal is None else f"cuda:{ordinal}")
        return functools.partial(torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=device)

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


FRAMEWORK = TorchAdapter()


def _plain_call(arrays: Arrays, settings: Settings) -> Arrays | None:
    """A shortcut for inference on ordinary q, k and v, whose host time has to match torch's own attention.

    It finds the same prepared call as the long way does, by a flat key. None means that it does not apply.
    """
    q, k, v = arrays.values()
    if not type(q) is type(k) is type(v) is torch.Tensor or q.requires_grad or k.requires_grad or v.requires_grad:
        return None
    if settings.dropout or _any_autocast() or forward_ad._current_level >= 0:
        return None
    try:
        addresses = q_address, k_address, v_address = [q.data_ptr(), k.data_ptr(), v.data_ptr()]
        slot = _slot(
            settings,
            q.shape, q.stride(), q.dtype, q.get_device(),
            k.shape, k.stride(), k.dtype, k.get_device(),
            v.shape, v.stride(), v.dtype, v.get_device(),
        )  # fmt: skip
    except RuntimeError:
        return None
    if (q_address | k_address | v_address) % 16 or 0 in addresses:
        return None
    if not slot:
        if not all(1 in tensor.stride() for tensor in (q, k, v)):  # It may be negated, which the key does not tell.
            return None
        slot.append(_call.prepare(FRAMEWORK, settings, ("q", "k", "v"), *(FRAMEWORK.locate(x)[0] for x in (q, k, v))))
    results: Arrays = slot[0].run(arrays, addresses)
    return results


def _plain_cache_call(arrays: Arrays, settings: Settings) -> Arrays | None:
    """The same for `decode`, `append` and `merge`, when every argument is an ordinary tensor on one device."""
    if _any_autocast() or forward_ad._current_level >= 0:
        return None
    key: list[Any] = [settings, *arrays]
    addresses = []
    try:
        for tensor in arrays.values():
            if type(tensor) is not torch.Tensor or tensor.requires_grad or not (address := tensor.data_ptr()):
                return None
            addresses.append(address)
            strides = tensor.stride()
            negated = 1 not in strides and tensor.is_neg()
            key += tensor.shape, strides, tensor.dtype, tensor.get_device(), address % 16, negated
    except RuntimeError:
        return None
    slot = _slot(*key)
    if not slot:
        if len({tensor.device for tensor in arrays.values()}) > 1:
            return None
        slot.append(
            _call.prepare(FRAMEWORK, settings, tuple(arrays), *(FRAMEWORK.locate(x)[0] for x in arrays.values()))
        )
    results: Arrays = slot[0].run(arrays, addresses)
    return results


def _cache_call(arrays: Arrays, settings: Settings) -> Arrays:
    FRAMEWORK.adopt(arrays)
    if _any_autocast() and "k_cache" in arrays:
        _autocast(arrays)
    if not _differentiated(arrays):
        return _call.run(FRAMEWORK, arrays, settings)
    if settings.operation != "merge":
        name = next(name for name, array in arrays.items() if getattr(array, "requires_grad", False))
        raise ValueError(
            f"cuflash.{settings.operation} has no gradient, but {label(name)} requires one; use torch.no_grad(), or "
            "train with cuflash.attention"
        )
    out, lse = _Merge.apply(arrays, settings, *arrays.values())
    return {"out": out, "lse": lse}


@functools.lru_cache(maxsize=1024)
def _slot(*key: Any) -> list[Any]:
    """Where the prepared call for `key` is kept."""
    return []


def _autocast(arrays: Arrays) -> None:
    """A cache is never cast, so the new tokens take its dtype, unless that is fp8."""
    kind = "cuda" if next(iter(arrays.values())).is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        cache = arrays.get("k_cache")
        dtype = torch.get_autocast_dtype(kind) if cache is None or cache.itemsize == 1 else cache.dtype
        for name in ("q", "k", "v", "dout"):
            if name in arrays and arrays[name].dtype in (torch.float16, torch.bfloat16, torch.float32):
                arrays[name] = arrays[name].to(dtype)


def _differentiated(arrays: Arrays) -> bool:
    if torch.is_grad_enabled():
        for array in arrays.values():
            if type(array) is not np.ndarray and array.requires_grad:
                return True
    if forward_ad._current_level >= 0:
        tensors = (array for array in arrays.values() if isinstance(array, torch.Tensor))
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError("cuflash has no forward-mode derivative")
    return False


def _backward(arrays: Arrays, settings: Settings) -> Arrays:
    if torch.are_deterministic_algorithms_enabled():
        settings = settings._replace(deterministic=True)
    gradients = _call.run(FRAMEWORK, arrays, settings)
    if _differentiated(arrays):
        # Tie the gradients to their inputs, or a loss that depends on them would silently treat them as constants.
        tied = _NoSecondDerivative.apply(gradients, *arrays.values())
        return dict(zip(gradients, tied, strict=True))
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arrays: Arrays, settings: Settings, *differentiable: Any) -> tuple[Any, Any]:
        results = _call.run(FRAMEWORK, arrays, _with_results(settings, True, False))
        tensors = {name: array for name, array in arrays.items() if isinstance(array, torch.Tensor)}
        ctx.on_host = {name: array for name, array in arrays.items() if name not in tensors}
        ctx.settings, ctx.names = settings, (*tensors, *results)
        ctx.save_for_backward(*tensors.values(), *results.values())
        ctx.set_materialize_grads(False)
        return results["out"], results["lse"]

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.on_host)
        arrays["dout"] = torch.zeros_like(arrays["out"]) if dout is None else dout.resolve_neg()
        if dlse is not None:
            arrays["dlse"] = dlse.resolve_neg()
        needed = dict(zip(_DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=True))
        gradients = _backward(arrays, _with_results(ctx.settings, False, needed["bias"]))
        return None, None, *(gradients[f"d{name}"] if needs else None for name, needs in needed.items())


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arrays: Arrays, settings: Settings, *parts: Any) -> tuple[Any, Any]:
        results = _call.run(FRAMEWORK, arrays, settings)
        ctx.names, ctx.layout = tuple(arrays), settings.layout
        ctx.save_for_backward(*parts)
        return results["out"], results["lse"]

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        parts = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return None, None, *merge_gradients(torch, torch.Tensor.to, parts, dout, dlse, ctx.layout).values()


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Arrays, *inputs: Any) -> tuple[Any, ...]:
        return tuple(gradients.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise NotImplementedError("cuflash.attention has no second derivative")


@functools.lru_cache(maxsize=256)
def _with_results(settings: Settings, return_lse: bool, bias_grad: bool) -> Settings:
    return settings._replace(return_lse=return_lse, bias_grad=bias_grad)
