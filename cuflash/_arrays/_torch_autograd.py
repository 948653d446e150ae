"""Records eager calls for torch's autograd. The operators of `_torch_ops` share its formulas."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from cuflash._arrays import Arrays
from cuflash._arrays._merge_gradient import merge_gradients
from cuflash._arrays._torch_memory import ADAPTER, NO_MEMORY, NoStorageError, run
from cuflash._settings import Settings
from cuflash._validate import label


def call(arrays: Arrays, settings: Settings) -> Arrays:
    """One of `arrays` requires a gradient."""
    if torch._C._are_functorch_transforms_active():
        raise TypeError(NO_MEMORY)
    ADAPTER.adopt(arrays)
    check_differentiable(arrays, settings)
    if settings.operation == "merge":
        out, lse = _Merge.apply(arrays, settings, *arrays.values())
    elif "dout" in arrays:
        return _tied_backward(arrays, settings)
    elif settings.return_lse:
        out, lse = _apply_attention(arrays, settings, *arrays.values())
    else:
        return {"out": _apply_attention(arrays, settings, *arrays.values())}
    return {"out": out, "lse": lse}


def check_differentiable(arrays: Arrays, settings: Settings) -> None:
    if settings.operation in ("decode", "append"):
        name = next(name for name, array in arrays.items() if getattr(array, "requires_grad", False))
        raise ValueError(
            f"cuflash.{settings.operation} has no gradient, but {label(name)} requires one; use torch.no_grad(), or "
            "train with cuflash.attention"
        )
    if "out" in arrays and "dout" not in arrays:
        raise ValueError("out= cannot be used while torch records gradients; drop it, or use torch.no_grad()")
    if "alibi_slopes" in arrays and getattr(arrays["alibi_slopes"], "requires_grad", False):
        raise ValueError("alibi_slopes gets no gradient, but it requires one; detach it, or learn a bias instead")


def run_backward(arrays: Arrays, settings: Settings) -> Arrays:
    if torch.are_deterministic_algorithms_enabled():
        settings = settings._replace(deterministic=True)
    return run(arrays, settings)


class Recipe(NamedTuple):
    """All that differentiating attention takes, but for the tensors."""

    forward: Settings
    backward: Settings
    saved: tuple[str, ...]
    returned: tuple[str, ...]  # each input's gradient, or "" if it wants none

    @classmethod
    def of(cls, settings: Settings, names: tuple[str, ...], needed: tuple[bool, ...]) -> "Recipe":
        returned = tuple(f"d{name}" if needs else "" for name, needs in zip(names, needed, strict=True))
        backward = settings._replace(return_lse=False, bias_grad="dbias" in returned)
        return cls(settings._replace(return_lse=True), backward, (*names, "out", "lse"), returned)


_remembered_recipe = functools.lru_cache(maxsize=256)(Recipe.of)


def attention_gradients(
    backward: Callable[[Arrays, Settings], Arrays], recipe: Recipe, saved: Arrays, dout: Any, dlse: Any = None
) -> Iterator[Any]:
    saved["dout"] = torch.zeros_like(saved["out"]) if dout is None else _dense(dout)
    if dlse is not None:
        saved["dlse"] = _dense(dlse)
    return map(backward(saved, recipe.backward).get, recipe.returned)


def merge_backward(parts: Arrays, layout: str, dout: Any, dlse: Any) -> list[Any]:
    return list(merge_gradients(torch, torch.Tensor.to, parts, _dense(dout), _dense(dlse), layout).values())


def _dense(gradient: Any) -> Any:
    """Autograd may send a gradient that is sparse, lazily negated, or all zeros and without memory."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    if torch.compiler.is_dynamo_compiling() or gradient.is_neg():
        return gradient.resolve_neg()
    return torch.zeros_like(gradient) if gradient._is_zerotensor() else gradient


def no_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("cuflash.attention has no second derivative")


def _eager_backward(arrays: Arrays, settings: Settings) -> Arrays:
    """A gradient may be a wrapper subclass, though no input was."""
    try:
        return _tied_backward(arrays, settings) if torch.is_grad_enabled() else run_backward(arrays, settings)
    except NoStorageError:
        from cuflash._arrays import _torch_ops  # which imports this module

        if not _torch_ops.can_unwrap(arrays):
            raise
    return _torch_ops.call(arrays, settings)


def _tied_backward(arrays: Arrays, settings: Settings) -> Arrays:
    """Ties the gradients to their inputs, or a loss that depends on them would silently treat them as constants."""
    gradients = run_backward(arrays, settings)
    return dict(zip(gradients, _NoSecondDerivative.apply(gradients, *arrays.values()), strict=True))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arrays: Arrays, settings: Settings, *inputs: Any) -> Any:
        recipe = _remembered_recipe(settings, tuple(arrays), ctx.needs_input_grad[2:])
        results = run(arrays, recipe.forward)
        out, lse = results["out"], results["lse"]
        on_host = {}
        if len(inputs) > 3:
            on_host = {name: array for name, array in arrays.items() if not isinstance(array, torch.Tensor)}
            inputs = tuple(None if name in on_host else array for name, array in arrays.items())
        ctx.call = recipe, on_host
        ctx.save_for_backward(*inputs, out, lse)
        ctx.set_materialize_grads(False)
        return (out, lse) if settings.return_lse else out

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        recipe, on_host = ctx.call
        saved = dict(zip(recipe.saved, ctx.saved_tensors, strict=True), **on_host)
        return None, None, *attention_gradients(_eager_backward, recipe, saved, *incoming)


# The Python layer of `apply` serves only torch.func, and takes as long as all the rest of a call.
_apply_attention = super(torch.autograd.Function, _Attention).apply


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arrays: Arrays, settings: Settings, *parts: Any) -> tuple[Any, Any]:
        results = run(arrays, settings)
        ctx.names, ctx.layout = tuple(arrays), settings.layout
        ctx.save_for_backward(*parts)
        return results["out"], results["lse"]

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        parts = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return None, None, *merge_backward(parts, ctx.layout, dout, dlse)


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Arrays, *inputs: Any) -> tuple[Any, ...]:
        return tuple(gradients.values())

    backward = staticmethod(no_second_derivative)
