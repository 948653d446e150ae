"""JAX arrays and tracers: checks at trace time, and differentiation. `_xla` holds the primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import NDArray

from cuflash import _checks, _values
from cuflash._arrays import Arrays, _xla, foreign_option
from cuflash._arrays._merge_gradient import merge_gradients
from cuflash._arrays._xla_callback import validate_operands, validate_shapes
from cuflash._gradients import Gradients
from cuflash._problem import Problem
from cuflash._settings import Settings
from cuflash._validate import Validated
from cuflash._validate.common import IN_LAYOUT

# NumPy constants are how JAX programs usually hold these.
_CONSTANTS = ("mask", "bias", "draft_mask", "cos", "sin")

jax.tree_util.register_dataclass(Gradients)


class JaxFramework:
    name = "JAX"

    def call(self, arrays: Arrays, settings: Settings) -> Arrays:
        if "out" in arrays and "dout" not in arrays:
            raise ValueError("out= cannot be used with JAX, whose arrays are immutable; use the returned array")
        for name, value in arrays.items():
            if not isinstance(value, jax.Array) and not (name in _CONSTANTS and isinstance(value, np.ndarray)):
                arrays[name] = foreign_option(name, value, self, arrays)
        seed = arrays.get("seed")
        if seed is not None and _is_key(seed):
            arrays["seed"] = jax.ShapeDtypeStruct(seed.shape if _is_typed_key(seed) else (), np.int64)
        validated = validate_shapes(arrays, settings)
        if seed is not None:
            arrays["seed"] = _seed_words(seed)
        _check_values(arrays, validated)
        results: Arrays = _call({name: _narrow(name, array) for name, array in arrays.items()}, settings)
        return results

    def host_option(self, array: Any) -> NDArray[Any] | None:
        return np.asarray(array) if _on_host(array) and not _is_typed_key(array) else None


FRAMEWORK = JaxFramework()


def _is_typed_key(seed: Any) -> bool:
    return bool(jnp.issubdtype(seed.dtype, jax.dtypes.prng_key))


def _is_key(seed: Any) -> bool:
    return _is_typed_key(seed) or (isinstance(seed, jax.Array) and seed.shape == (2,) and seed.dtype == np.uint32)


def _seed_words(seed: Any) -> Any:
    """The seed's 64 bits as two uint32, low first, because JAX has no 64-bit integers by default."""
    if isinstance(seed, np.ndarray):
        return seed.reshape(1).view(np.uint32)
    if _is_key(seed):
        return jax.random.bits(seed.reshape(()) if _is_typed_key(seed) else seed, (2,), np.uint32)
    seed = seed.reshape(())
    if seed.dtype.itemsize == 8:
        return jax.lax.bitcast_convert_type(seed, np.uint32)
    return jnp.stack([seed.astype(np.uint32), jnp.where(seed < 0, np.uint32(2**32 - 1), np.uint32(0))])


def _narrow(name: str, array: Any) -> Any:
    """Saturates a host array where JAX's own conversion to 32 bits would wrap or overflow."""
    if not isinstance(array, np.ndarray) or array.dtype == jax.dtypes.canonicalize_dtype(array.dtype):
        return array
    if name in ("mask", "draft_mask"):
        return array != 0
    limits = np.finfo(np.float32) if array.dtype.kind == "f" else np.iinfo(np.int32)
    return np.where(np.isinf(array), array, np.clip(array, limits.min, limits.max)).astype(limits.dtype)


def _check_values(arrays: Arrays, validated: Validated) -> None:
    checked = {name: arrays[name] for name in _checks.checked_names(validated)}
    strict = _values.checks_device_values()

    def check(known: Arrays) -> None:
        _checks.check_values({name: np.asarray(array) for name, array in known.items()}, validated, strict=strict)

    if not strict:
        check({name: x for name, x in checked.items() if isinstance(x, np.ndarray) or _on_host(x)})
    elif any(isinstance(array, jax.core.Tracer) for array in checked.values()):
        jax.debug.callback(check, {name: _narrow(name, array) for name, array in checked.items()})
    else:
        check(checked)


def _on_host(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and all(device.platform == "cpu" for device in array.devices())


@functools.partial(jax.jit, static_argnums=1)
def _call(arrays: Arrays, settings: Settings) -> Arrays:
    if settings.operation != "attention":
        return (_merge if settings.operation == "merge" else _xla.bind)(_xla.vary_like(arrays, arrays), settings)
    validated = validate_operands(arrays, settings)
    operands = {name: _regular(name, array, validated) for name, array in arrays.items()}
    operands = _xla.vary_like(operands, operands)  # so that JAX sums the gradient of what the shards share
    if arrays["q"].ndim == 2:
        settings = settings._replace(layout="bshd")
    results = _xla.bind(operands, settings) if "dout" in arrays else _attention(operands, settings)
    return {name: results[name].reshape(spec.shape) for name, spec in validated.results.items()}


def _regular(name: str, array: Any, validated: Validated) -> Any:
    """Gives the arrays of unpacked input all their axes, and one batch axis at least, so that vmap can add its own."""
    problem = validated.problem
    assert isinstance(problem, Problem)
    if problem.packed or name == "seed" or (name in IN_LAYOUT and problem.batch_shape):
        return array
    array = array.reshape(problem.arrays[name].shape)
    if name in ("q_offset", "q_lens", "kv_lens"):
        array = jnp.broadcast_to(array, problem.batch_shape)
    return array if problem.batch_shape or name == "sinks" else array[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attention(operands: Arrays, settings: Settings) -> Arrays:
    return _xla.bind(operands, settings)


def _forward(primals: Arrays, settings: Settings) -> tuple[Arrays, tuple[Arrays, dict[str, None]]]:
    operands = {name: primal.value for name, primal in primals.items()}
    wanted = dict.fromkeys(name for name, primal in primals.items() if primal.perturbed)  # keys stay static
    if "alibi_slopes" in wanted:
        raise ValueError("alibi_slopes gets no gradient; wrap it in jax.lax.stop_gradient, or learn a bias instead")
    results = _xla.bind(operands, settings._replace(return_lse=True))
    return results if settings.return_lse else {"out": results["out"]}, ({**operands, **results}, wanted)


def _backward(settings: Settings, saved: tuple[Arrays, dict[str, None]], cotangents: Arrays) -> tuple[Arrays]:
    arrays, wanted = saved
    given = {f"d{name}": value for name, value in cotangents.items() if not isinstance(value, SymbolicZero)}
    if "dout" not in given:
        given["dout"] = jnp.zeros_like(arrays["out"])
    gradients = _xla.bind({**arrays, **given}, settings._replace(return_lse=False, bias_grad="bias" in wanted))
    return ({name: gradients.get(f"d{name}") for name in arrays if name not in ("out", "lse")},)


_attention.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _merge(parts: Arrays, settings: Settings) -> Arrays:
    return _xla.bind(parts, settings)


def _merge_forward(parts: Arrays, settings: Settings) -> tuple[Arrays, Arrays]:
    return _merge(parts, settings), parts


def _merge_backward(settings: Settings, parts: Arrays, cotangents: Arrays) -> tuple[Arrays]:
    return (merge_gradients(jnp, jnp.asarray, parts, cotangents["out"], cotangents["lse"], settings.layout),)


_merge.defvjp(_merge_forward, _merge_backward)
