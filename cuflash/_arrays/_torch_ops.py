"""The registered operators `torch.ops.cuflash.*`, for torch.compile, export, dispatch modes and wrapper subclasses.

Each takes a list of tensors, their names in one string, and the settings. `append` takes its caches first, since it
changes them. `call` and what it uses are traced by torch.compile.
"""

import functools
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cuflash._arrays import Arrays, _torch_autograd
from cuflash._arrays._torch_memory import run
from cuflash._problem import ArraySpec
from cuflash._settings import Settings, show
from cuflash._validate import label, validate
from cuflash._validate.common import CACHES, check_cache_rank
from cuflash._values import SMALL_OPTIONS

_ARGUMENTS = (
    "Tensor[] tensors, str names, SymInt? left, SymInt? right, SymInt? num_splits, float? scale, float? softcap, "
    "float dropout, str layout, str backend, bool deterministic, bool return_lse, bool bias_grad, "
    "bool rotary_interleaved, bool batch_invariant"
)
_LARGEST = 2**63 - 1


def call(arrays: Arrays, settings: Settings) -> Arrays:
    device = next(iter(arrays.values())).device
    tensors = {name: _as_tensor(name, value, device) for name, value in arrays.items()}
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        _torch_autograd.check_differentiable(tensors, settings)
    if "dout" in tensors:
        return _backward(tensors, settings)
    if settings.operation == "append":
        from cuflash._arrays._torch_views import pinned

        caches = {name: tensors.pop(name) for name in CACHES}
        for name, cache in caches.items():
            check_cache_rank(name, tuple(cache.shape))  # the operator would take a fifth axis for `pinned`'s
        torch.ops.cuflash.append.default(*map(pinned, caches.values()), *_flatten(tensors, settings))
        return caches
    out = tensors.pop("out", None)
    # The backward pass needs lse, and whether there will be one is not always known yet.
    return_lse = settings.return_lse or settings.operation != "decode"
    operator = getattr(torch.ops.cuflash, settings.operation).default
    results = operator(*_flatten(tensors, settings._replace(return_lse=return_lse)))
    return {"out": results[0] if out is None else _copy(out, results[0]), "lse": results[-1]}


def can_unwrap(arrays: Arrays) -> bool:
    """Whether all tensors are dense and whole, and one is a wrapper, which hands an operator the tensor inside it."""
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    tensors = [array for array in arrays.values() if isinstance(array, torch.Tensor)]
    if any(x.is_nested or x.layout != torch.strided or isinstance(x, distributed) for x in tensors):
        return False
    return any(type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in tensors)


def _backward(tensors: Arrays, settings: Settings) -> Arrays:
    names = ["dq", "dk", "dv"] + ["dbias"] * settings.bias_grad + ["dsinks"] * ("sinks" in tensors)
    return dict(zip(names, torch.ops.cuflash.attention_backward.default(*_flatten(tensors, settings)), strict=True))


def _copy(out: Any, result: Any) -> Any:
    if out.dtype != result.dtype:
        raise TypeError(f"out must have dtype {result.dtype}, got {out.dtype}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(f"out must have shape {result.shape} on {result.device}, got {out.shape} on {out.device}")
    return out.copy_(result)


def _as_tensor(name: str, value: Any, device: Any) -> Any:
    """Small options move to the device, so that a number that changes between calls stays a variable of the graph."""
    if name not in SMALL_OPTIONS:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{label(name)} must be a torch array, got {show(value)}")
        return value
    if isinstance(value, (torch.Tensor, np.ndarray)):
        tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
        return tensor.to(device) if tensor.device.type == "cpu" else tensor
    is_real = SMALL_OPTIONS[name] == "float64"
    if name == "seed" and isinstance(value, numbers.Integral) and not 0 <= int(value) <= _LARGEST:
        value = (int(value) + 2**63) % 2**64 - 2**63
    if isinstance(value, (list, tuple)):
        return torch.tensor(value, dtype=torch.float64 if is_real else None, device=device)
    return torch.full((), value, dtype=torch.float64 if is_real else None, device=device)


def _flatten(tensors: Arrays, settings: Settings) -> tuple[Any, ...]:
    counts = [None if count is None else min(count, _LARGEST) for count in (*settings.window, settings.num_splits)]
    return (
        list(tensors.values()), " ".join(tensors.keys()), *counts, settings.scale, settings.softcap, settings.dropout,
        settings.layout, settings.backend, settings.deterministic, settings.return_lse, settings.bias_grad,
        settings.rotary_interleaved, settings.batch_invariant,
    )  # fmt: skip


def _unflatten(operation: str, arguments: Sequence[Any]) -> tuple[Arrays, Settings]:
    if operation == "append":
        k_cache, v_cache, tensors, names, *others = arguments
        # See `_torch_views.pinned`.
        caches = [cache[0] if cache.ndim == 5 and cache.shape[0] == 1 else cache for cache in (k_cache, v_cache)]
        arguments = [*caches, *tensors], f"k_cache v_cache {names}", *others
    tensors, names, left, right, num_splits, scale, softcap, dropout, layout, backend, *flags = arguments
    deterministic, return_lse, bias_grad, rotary_interleaved, batch_invariant = flags
    settings = Settings(
        scale, layout, (left, right), softcap, dropout, deterministic, backend, return_lse, bias_grad,
        operation.removesuffix("_backward"), rotary_interleaved, num_splits, batch_invariant,
    )  # fmt: skip
    return dict(zip(names.split(), tensors, strict=True)), settings


def _kernel(operation: str, *arguments: Any) -> list[Any] | None:
    runner = _torch_autograd.run_backward if operation == "attention_backward" else run
    results = runner(*_unflatten(operation, arguments))
    return None if operation == "append" else list(results.values())


def _fake(operation: str, *arguments: Any) -> list[Any] | None:
    """The same validation as at run time, on sizes that may be symbols, tells the results' shapes and strides."""
    tensors, settings = _unflatten(operation, arguments)
    specs = {
        name: ArraySpec(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in tensors.items()
    }
    # Working out the default scale would fix the head size.
    results = validate(specs, settings._replace(scale=1.0), mirror_strides=True).results.values()
    first = next(iter(tensors.values()))
    fakes = [first.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype)) for spec in results]
    return None if operation == "append" else fakes


def _save(operation: str, ctx: Any, inputs: Sequence[Any], output: list[Any]) -> None:
    tensors, ctx.settings = _unflatten(operation, inputs)
    ctx.needed = {name: tensor.requires_grad for name, tensor in tensors.items()}
    ctx.others = (None,) * (len(inputs) - 1)
    ctx.save_for_backward(*tensors.values(), *(output if operation == "attention" else ()))
    ctx.set_materialize_grads(operation == "merge")


def _differentiate_attention(ctx: Any, incoming: list[Any]) -> tuple[Any, ...]:
    recipe = _torch_autograd.Recipe.of(ctx.settings, tuple(ctx.needed), tuple(ctx.needed.values()))
    saved = dict(zip(recipe.saved, ctx.saved_tensors, strict=True))
    return [*_torch_autograd.attention_gradients(_backward, recipe, saved, *incoming)], *ctx.others


def _differentiate_merge(ctx: Any, incoming: list[Any]) -> tuple[Any, ...]:
    parts = dict(zip(ctx.needed, ctx.saved_tensors, strict=True))
    return _torch_autograd.merge_backward(parts, ctx.settings.layout, *incoming), *ctx.others


def _register(operation: str, backward: Any = None) -> None:
    name, schema = f"cuflash::{operation}", f"({_ARGUMENTS}) -> Tensor[]"
    if operation == "append":
        schema = f"(Tensor(a!) k_cache, Tensor(b!) v_cache, {_ARGUMENTS}) -> ()"
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    torch.library.impl(name, ("cpu", "cuda"), functools.partial(_kernel, operation))
    torch.library.register_fake(name, functools.partial(_fake, operation))
    if backward:
        torch.library.register_autograd(name, backward, setup_context=functools.partial(_save, operation))


_register("attention", _differentiate_attention)
_register("attention_backward", _torch_autograd.no_second_derivative)
_register("merge", _differentiate_merge)
_register("decode")
_register("append")
