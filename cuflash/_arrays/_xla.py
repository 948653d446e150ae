"""A JAX primitive for every operation.

Being a primitive, it learns its platform and devices when it is lowered, and can fold vmap's axis into the batch.
Its operands are what `_jax` makes of the arguments: the seed, for one, is two uint32.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from cuflash._arrays import Arrays, _shards, _xla_callback
from cuflash._arrays._xla_callback import result_types, validate_operands
from cuflash._settings import Settings

Names = tuple[str, ...]
_NO_MESH = jax.sharding.AbstractMesh((), ())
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
    return {name: _vary(x, missing[name]) if missing[name] else x for name, x in arrays.items()}


def _vary(array: Any, axes: Names) -> Any:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return vars(jax.lax)["pvary"](array, axes)  # its name before JAX 0.8.2


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else getattr(kind, "vma", ()))


def _named_results(operands: Arrays, settings: Settings) -> tuple[Arrays, _shards.Factors]:
    """The results' types, and the factors of both operands and results."""
    validated = validate_operands(operands, settings)
    results = dict(zip((*validated.overwritten, *validated.results), result_types(validated, operands), strict=True))
    return results, _shards.factors_of(operands | results, validated)


def _abstract(*avals: Any, names: Names, settings: Settings) -> list[Any]:
    """On a mesh with explicit axes, the results' shardings are part of their types."""
    operands = dict(zip(names, avals, strict=True))
    results, factors = _named_results(operands, settings)
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return list(results.values())
    specs = {name: operand.sharding.spec for name, operand in operands.items()}
    splits = _shards.choose_splits(operands | results, factors, specs, mesh)
    for name, result in results.items():
        # A cache keeps its sharding, and a gradient has that of its input.
        spec = specs.get(name.removeprefix("d"), _shards.partition_spec(factors[name], splits))
        results[name] = result.update(sharding=NamedSharding(mesh, spec))
    return list(results.values())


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


def _lower(platform: str, context: Any, *values: Any, names: Names, settings: Settings) -> Any:
    operands = dict(zip(names, context.avals_in, strict=True))
    is_empty = not all(math.prod(aval.shape) for aval in (*context.avals_in, *context.avals_out))
    if _device_count(context) == 1 or is_empty or (platform != "cpu" and settings.backend == "cpu"):

        def function(*arrays: Any) -> Any:
            return _xla_callback.call(platform, dict(zip(names, arrays, strict=True)), settings)
    else:
        call = _xla_callback.ShardCall(context.module_context, platform, operands, settings)
        function = _partitioned(call, operands, settings)
    return mlir.lower_fun(function)(context, *values)


def _device_count(context: Any) -> int:
    """Over how many devices XLA partitions the call. Inside shard_map it is a shard already."""
    return int(getattr(context.module_context.axis_context, "num_devices", 1))


def _partitioned(call: _xla_callback.ShardCall, operands: Arrays, settings: Settings) -> Any:
    """`call`, with what XLA has to know to run it on each device's shard, and not on gathered arrays."""
    if jax.__version_info__ < (0, 7, 2):
        raise NotImplementedError(
            f"cuflash needs JAX 0.7.2 or newer in a program sharded over several devices, got {jax.__version__}; "
            "upgrade JAX, or call cuflash inside shard_map"
        )
    results, factors = _named_results(operands, settings)

    def on_shard(splits: _shards.Splits, *arrays: Any) -> list[Any]:
        shard = dict(zip(operands, arrays, strict=True))
        with jax.sharding.use_abstract_mesh(_NO_MESH):  # The caller's mesh would annotate what is already a shard.
            if "seed" in shard and splits:
                shard["seed"] = _shards.local_seed(shard["seed"], shard["q"], factors["q"], splits)
            return [_shards.sum_shared(*result, factors, splits) for result in zip(results, call(shard), strict=True)]

    def partition(mesh: Any, given: Any, _: Any) -> tuple[Any, ...]:
        if mesh.empty:  # No array of the program has a NamedSharding, so the devices form a line.
            mesh = jax.sharding.Mesh(given[0].sharding._device_assignment, ("devices",))
        specs = {name: _shards.nearest_spec(array, mesh) for name, array in zip(operands, given, strict=True)}
        splits = _shards.choose_splits(operands | results, factors, specs, mesh)
        shardings = {name: NamedSharding(mesh, _shards.partition_spec(factors[name], splits)) for name in factors}
        return (
            mesh,
            functools.partial(on_shard, splits),
            [*map(shardings.get, results)],
            (*map(shardings.get, operands),),
        )

    function = custom_partitioning(lambda *arrays: on_shard({}, *arrays))
    function.def_partition(
        partition,
        decode_shardings=False,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        **_shards.sharding_rule(operands | results, factors, list(operands), list(results)),
    )
    return function


_primitive.def_abstract_eval(_abstract)
_primitive.def_impl(_eager)
ad.primitive_jvps[_primitive] = _no_derivative
batching.primitive_batchers[_primitive] = _batched
prim_requires_devices_during_lowering.add(_primitive)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
