"""torch tensors: autocast and seeds, then the way to the kernels that suits the caller."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from cuflash._arrays import Arrays, _torch_autograd, _torch_ops
from cuflash._arrays._torch_memory import ADAPTER, NoStorageError, run
from cuflash._settings import Settings

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)

_compiling = torch.compiler.is_dynamo_compiling
_grad_enabled = torch.is_grad_enabled
# Every call asks these, and their public spellings would take a quarter of its host time.
_any_autocast = torch._C._is_any_autocast_enabled
_any_requires_grad = torch._C._any_requires_grad
_dispatch_modes = torch._C._len_torch_dispatch_stack


class TorchFramework:
    name = "torch"

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        # The compiler, export and selective checkpointing see only registered operators, which cost host time.
        watched = _compiling() or _dispatch_modes() or (is_in_torch_dispatch_mode() and _before_dispatch())
        if watched or _any_autocast():
            autocast(arrays)
        if settings.dropout and "seed" not in arrays and "dout" not in arrays:
            # Drawn on the device, so that each replay of a CUDA graph draws again.
            arrays["seed"] = torch.randint(2**62, (), device=arrays["q"].device)
        if forward_ad._current_level >= 0:
            _refuse_tangents(arrays)
        if watched:
            return _torch_ops.call(arrays, settings)
        try:
            if _grad_enabled() and _any_requires_grad(*arrays.values()):
                return _torch_autograd.call(arrays, settings)
            return _torch_autograd.run_backward(arrays, settings) if "dout" in arrays else run(arrays, settings)
        except NoStorageError:
            if not _torch_ops.can_unwrap(arrays):
                raise
        return _torch_ops.call(arrays, settings)

    def host_option(self, array: Any) -> NDArray[Any] | None:
        return ADAPTER.host_option(array)


FRAMEWORK = TorchFramework()


def autocast(arrays: Arrays) -> None:
    """A cache is never cast, so the new tokens take its dtype, unless that is fp8."""
    kind = "cuda" if next(iter(arrays.values())).is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        cache = arrays.get("k_cache")
        has_dtype = isinstance(cache, torch.Tensor) and cache.dtype.itemsize > 1
        dtype = arrays["k_cache"].dtype if has_dtype else torch.get_autocast_dtype(kind)
        for name in ("q", "k", "v", "dout"):
            if isinstance(arrays.get(name), torch.Tensor) and arrays[name].dtype in _CASTABLE:
                arrays[name] = arrays[name].to(dtype)


def _before_dispatch() -> bool:
    """Whether this thread has a pre-dispatch mode, which is on a stack of its own. Too slow to ask on every call."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch))


def _refuse_tangents(arrays: Arrays) -> None:
    tensors = (array for array in arrays.values() if isinstance(array, torch.Tensor))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("cuflash has no forward-mode derivative")
