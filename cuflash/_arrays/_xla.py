"""A JAX primitive for every operation, which XLA runs as a callback on its own buffers and stream.

Being a primitive, it learns its platform when it is lowered, and can fold vmap's axis into the batch.
Its operands are what `_jax` makes of the arguments: the seed, for one, is two uint32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cuflash import _gpu
from cuflash._arrays import Arrays, _capsule
from cuflash._host import host_runner, numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import Validated, validate

Names = tuple[str, ...]
_SEED = jax.ShapeDtypeStruct((), np.int64)
_BROADCASTING = ("mask", "bias", "range_start", "range_stop", "alibi_slopes")

_primitive = Primitive("cuflash_attention")
_primitive.multiple_results = True


def bind(operands: Arrays, settings: Settings) -> Arrays:
    results = _primitive.bind(*operands.values(), names=tuple(operands), settings=settings)
    validated = validate_operands(operands, settings)
    return vary_like(dict(zip((*validated.overwritten, *validated.results), results, strict=True)), operands)


def vary_like(arrays: Arrays, others: Arrays) -> Arrays:
    """Inside shard_map, marks `arrays` as differing along every mesh axis along which one of `others` does."""
    axes = frozenset().union(*map(_varying_axes, others.values()))
    missing = {name: tuple(sorted(axes - _varying_axes(array))) for name, array in arrays.items()}
    return {name: jax.lax.pcast(x, missing[name], to="varying") if missing[name] else x for name, x in arrays.items()}


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else getattr(kind, "vma", ()))


def validate_shapes(arrays: Arrays, settings: Settings) -> Validated:
    """XLA's buffers are compact and aligned, so shapes and dtypes tell all."""
    return _validated(tuple((name, array.shape, array.dtype) for name, array in arrays.items()), settings)


def validate_operands(operands: Arrays, settings: Settings) -> Validated:
    return validate_shapes({**operands, "seed": _SEED} if "seed" in operands else operands, settings)


@functools.lru_cache(maxsize=1024)
def _validated(arrays: tuple[tuple[str, tuple[int, ...], Any], ...], settings: Settings) -> Validated:
    return validate({name: ArraySpec.compact(shape, str(dtype)) for name, shape, dtype in arrays}, settings)


def _result_types(validated: Validated, operands: Arrays) -> list[Any]:
    """A cache that is appended to is both an operand and a result."""
    caches = [jax.core.ShapedArray(operands[name].shape, operands[name].dtype) for name in validated.overwritten]
    return caches + [jax.core.ShapedArray(spec.shape, numpy_dtype(spec.dtype)) for spec in validated.results.values()]


def _abstract(*operands: Any, names: Names, settings: Settings) -> list[Any]:
    arrays = dict(zip(names, operands, strict=True))
    return _result_types(validate_operands(arrays, settings), arrays)


_jitted = jax.jit(_primitive.bind, static_argnames=("names", "settings"))


def _eager(*operands: Any, names: Names, settings: Settings) -> Any:
    with jax.disable_jit(False):
        return _jitted(*operands, names=names, settings=settings)


def _no_derivative(*operands: Any, names: Names, settings: Settings) -> None:
    if settings.operation != "attention":
        raise ValueError(
            f"cuflash.{settings.operation} has no gradient; wrap its inputs in jax.lax.stop_gradient, or train with "
            "cuflash.attention"
        )
    raise NotImplementedError("cuflash.attention has no second derivative")


def _batched(operands: Any, axes: Any, *, names: Names, settings: Settings) -> tuple[Any, list[int]]:
    arrays = dict(zip(names, operands, strict=True))
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in zip(names, axes, strict=True) if axis is not None
    }
    size = len(next(iter(mapped.values())))
    # One more batch axis would renumber dropout's sequences and sum dsinks over the examples. Packed input has none.
    apart = "seed" in names or "cu_seqlens_q" in names or "sinks" in mapped or ("sinks" in names and "dout" in names)
    # Nor can a cache take another, or 2-D and packed parts of `merge`.
    if apart or "k_cache" in names or ("out0" in names and arrays["out0"].ndim - ("out0" in mapped) <= 3):

        def one_example(example: Arrays) -> Any:
            return _primitive.bind(*{**arrays, **example}.values(), names=names, settings=settings)

        results = jax.lax.map(one_example, mapped)
    else:
        for name, array in arrays.items():
            if name not in mapped and name != "sinks":
                shared = name in _BROADCASTING and not (name == "bias" and settings.bias_grad)
                mapped[name] = jnp.broadcast_to(array, (1 if shared else size, *array.shape))
        results = _primitive.bind(*{**arrays, **mapped}.values(), names=names, settings=settings)
    return results, [0] * len(results)


def _lower(platform: str, *operands: Any, names: Names, settings: Settings) -> Any:
    arrays = dict(zip(names, operands, strict=True))
    validated = validate_operands(arrays, settings)
    types = _result_types(validated, arrays)
    # XLA copies an aliased operand first, unless it is donated or has no other use.
    aliases = {names.index(name): index for index, name in enumerate(validated.overwritten)}
    if not any(math.prod(result.shape) for result in types):
        return [jnp.zeros(result.shape, result.dtype) for result in types]
    if platform == "cpu":
        fill = _host_function(validated)
        call = buffer_callback(lambda _, results, *inputs: fill(inputs, results), types, input_output_aliases=aliases)
        return call(*operands)
    if settings.backend == "cpu":
        return jax.pure_callback(functools.partial(_on_copies, validated, _host_function(validated)), types, *operands)
    launcher = _Launcher(validated)
    workspace = jax.ShapeDtypeStruct((math.ceil(launcher.workspace_bytes / 4),), np.uint32)
    return buffer_callback(launcher, [*types, workspace], input_output_aliases=aliases)(*operands)[:-1]


def _host_function(validated: Validated) -> Callable[..., None]:
    compute = host_runner(validated.problem, prefer_gpu=False)

    def fill(inputs: Any, results: Any) -> None:
        views = {name: np.asarray(buffer) for name, buffer in _named(validated, inputs, results).items()}
        if "seed" in views:
            views["seed"] = views["seed"].view(np.int64)
        compute(validated.views(views))

    return fill


def _named(validated: Validated, inputs: Any, results: Any) -> Arrays:
    """The buffers in the problem's order. A cache that is written to is taken from among the results."""
    buffers = dict(zip((name for name in validated.arrays if name not in validated.results), inputs, strict=True))
    return buffers | dict(zip((*validated.overwritten, *validated.results), results, strict=True))


def _on_copies(validated: Validated, fill: Callable[..., None], *inputs: Any) -> list[Any]:
    given = dict(zip(validated.arrays, inputs, strict=False))
    results = [np.array(given[name]) for name in validated.overwritten]
    results += [np.empty(spec.shape, numpy_dtype(spec.dtype)) for spec in validated.results.values()]
    fill(inputs, results)
    return results


class _Launcher:
    """The callback on a GPU. It compiles when it is made, since XLA has to know the workspace's size beforehand."""

    def __init__(self, validated: Validated) -> None:
        self.validated, self.problem = validated, validated.problem
        ordinal = jax.local_devices(backend="cuda")[0].local_hardware_id
        self.plans = {ordinal: _gpu.plan(self.problem, _gpu.device(ordinal))}
        self.workspace_bytes = max(self.plans[ordinal].workspace_bytes, 16)

    def __call__(self, context: Any, results: list[Any], *inputs: Any) -> None:
        ordinal = results[-1].__dlpack_device__()[1]
        if ordinal not in self.plans:
            self.plans[ordinal] = _gpu.plan(self.problem, _gpu.device(ordinal))
        plan = self.plans[ordinal]
        if plan.workspace_bytes > self.workspace_bytes:
            raise RuntimeError(
                f"GPU {ordinal} differs from JAX's first; choose cards of one kind with CUDA_VISIBLE_DEVICES"
            )
        buffers = *_named(self.validated, inputs, results[:-1]).values(), results[-1]
        *addresses, workspace = everything = [_address(buffer) for buffer in buffers]
        if any(address % 16 for address in everything):
            raise RuntimeError("XLA gave cuflash a buffer that does not start on a multiple of 16 bytes")
        plan.launch([*addresses, *self.validated.constants], workspace, context.stream)


def _address(buffer: Any) -> int:
    """Through DLPack, because the CUDA array interface has no bfloat16."""
    capsule = buffer.__dlpack__()
    tensor, _ = _capsule.open_capsule("XLA's buffer", capsule)
    return int((tensor.data or 0) + tensor.byte_offset)


_primitive.def_abstract_eval(_abstract)
_primitive.def_impl(_eager)
ad.primitive_jvps[_primitive] = _no_derivative
batching.primitive_batchers[_primitive] = _batched
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_lower, _platform)), platform=_platform)
