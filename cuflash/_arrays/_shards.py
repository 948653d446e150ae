"""Which axes of a JAX call may be split over devices, and what one device then computes.

A factor names what an axis counts: one of the batch axes, or the heads. Axes with the same factor are split alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from cuflash._arrays import Arrays
from cuflash._validate import Validated
from cuflash._validate.common import CACHES, IN_LAYOUT

Factors = Mapping[str, tuple[str | None, ...]]  # for each array, the factor of each axis
Splits = dict[str, tuple[str, ...]]  # the mesh axes that each factor is split over

HEADS = "heads"
# `_dropout._mix` as data: an increment, then shifts and multipliers.
_MIX_INCREMENT = 0x9E3779B97F4A7C15
_MIX_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# The problem's axes after the batch.
_AXES: Factors = {
    **dict.fromkeys((*IN_LAYOUT, *CACHES), (None, HEADS, None)),
    **dict.fromkeys(("lse", "dlse"), (HEADS, None)),
    **dict.fromkeys(("mask", "bias", "dbias"), (HEADS, None, None)),
    **dict.fromkeys(("range_start", "range_stop", "positions", "block_table"), (None,)),
    **dict.fromkeys(("q_offset", "q_lens", "kv_lens", "cache_lens", "start"), ()),
    **dict.fromkeys(("alibi_slopes", "sinks", "dsinks", "k_scale", "v_scale"), (HEADS,)),
    "draft_mask": (None, None),
}
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # It moved in JAX 0.8.


def factors_of(arrays: Arrays, validated: Validated) -> Factors:
    """`arrays` are the operands and the results."""
    tokens = arrays[next(name for name in ("q", "k", "out0") if name in arrays)]
    paged = "block_table" in arrays
    # Devices that appended different sequences to copies of one pool of pages would end up with different pools.
    whole_batch = paged and bool(validated.overwritten)
    batch = tuple(None if whole_batch else f"batch{axis}" for axis in range(tokens.ndim - 3))
    if "seed" in arrays:  # Dropout numbers the sequences, so a device needs a run of them.
        first = next((axis for axis in range(len(batch)) if tokens.shape[axis] > 1), None)
        batch = tuple(factor if axis == first else None for axis, factor in enumerate(batch))

    factors = {}
    for name, array in arrays.items():
        axes = _AXES.get(name.rstrip("0123456789"))
        found = [] if axes is None or tokens.ndim == 2 else [*(() if paged and name in CACHES else batch), *axes]
        if name in validated.swapped:
            found[-3], found[-2] = found[-2], found[-3]
        found = ([None] * array.ndim + found)[len(found) :]
        factors[name] = tuple(factor if size > 1 else None for factor, size in zip(found, array.shape, strict=True))
    return factors


def sharding_rule(arrays: Arrays, factors: Factors, operands: Sequence[str], results: Sequence[str]) -> dict[str, Any]:
    """The same in the notation of `custom_partitioning`, from which XLA works out the results' shardings."""
    kv_heads = min(_sizes(arrays, factors, HEADS), default=1)
    whole: list[str] = []  # XLA wants these in order of appearance.
    sizes = {}

    def word(name: str, axis: int) -> str:
        factor, size = factors[name][axis], arrays[name].shape[axis]
        if factor is None:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        if factor == HEADS and size != kv_heads:
            whole.append("group")
            sizes["group"] = size // kv_heads
            return f"({HEADS} group)"
        return factor

    def words(names: Sequence[str]) -> str:
        return ", ".join(" ".join(word(name, axis) for axis in range(arrays[name].ndim)) for name in names)

    rule = f"{words(operands)} -> {words(results)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(dict.fromkeys(whole)), **sizes}


def nearest_spec(array: Any, mesh: Any) -> list[tuple[str, ...]]:
    """The mesh axes along which each axis of an array is split. XLA may use part of one, which JAX cannot decode."""
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    starts = np.array([[part.start or 0 for part in slices[device]] for device in mesh.devices.flat])
    entries = []
    for axis in range(array.ndim):
        grid = starts[:, axis].reshape(mesh.devices.shape)
        spans = {name: np.ptp(grid, number).max() for number, name in enumerate(mesh.axis_names)}
        entries.append(tuple(sorted(filter(spans.get, spans), key=spans.__getitem__, reverse=True)))
    return entries


def choose_splits(arrays: Arrays, factors: Factors, specs: Mapping[str, Sequence[Any]], mesh: Any) -> Splits:
    """Follows the first operand that is split along a factor, as far as every array can be split evenly."""
    splits: Splits = {}
    for name in sorted(specs, key=lambda name: name not in CACHES):  # Moving a cache would cost most.
        for factor, entry in zip(factors[name], specs[name], strict=False):
            if factor is None or factor in splits or entry is None:
                continue
            taken = {axis for axes in splits.values() for axis in axes}
            axes = [axis for axis in (entry if isinstance(entry, tuple) else (entry,)) if axis not in taken]
            while math.gcd(*_sizes(arrays, factors, factor)) % math.prod(mesh.shape[axis] for axis in axes):
                axes.pop()
            if axes:
                splits[factor] = tuple(axes)
    return splits


def partition_spec(factors: Sequence[str | None], splits: Splits) -> PartitionSpec:
    return PartitionSpec(*(splits.get(factor) if factor else None for factor in factors))


def sum_shared(name: str, result: Any, factors: Factors, splits: Splits) -> Any:
    """The gradient of an array that several devices share is the sum of theirs."""
    axes = tuple(axis for factor, axes in splits.items() if factor not in factors[name] for axis in axes)
    if not axes:
        return result
    return jax.lax.psum(result.astype(jnp.promote_types(result.dtype, np.float32)), axes).astype(result.dtype)


def local_seed(seed: Any, q: Any, q_factors: Sequence[str | None], splits: Splits) -> Any:
    """The seed with which a shard, numbering its sequences and heads from 0, drops what the whole call would."""
    sequence = head = jnp.uint32(0)
    for factor, size in zip(q_factors, q.shape, strict=True):
        if factor == HEADS and factor in splits:
            head = (jax.lax.axis_index(splits[factor]) * size).astype(np.uint32)
        elif factor in splits:
            sequence = (jax.lax.axis_index(splits[factor]) * math.prod(q.shape[:-3])).astype(np.uint32)
    with _enable_x64(True):
        low, high, sequence, head = (word.astype(np.uint64) for word in (seed[0], seed[1], sequence, head))
        return jax.lax.bitcast_convert_type(_moved(high << 32 | low, sequence << 32 | head), np.uint32)


def _moved(seed: Any, distance: Any) -> Any:
    """A head's stream follows from `mix(seed) + (sequence << 32 | head)`, and each step of `mix` can be undone."""
    z = seed + np.uint64(_MIX_INCREMENT)
    for shift, multiplier in _MIX_STEPS:
        z = (z ^ z >> shift) * np.uint64(multiplier)
    z = z + distance
    for shift, multiplier in reversed(_MIX_STEPS):
        z = z * np.uint64(pow(multiplier, -1, 2**64))
        z = z ^ z >> shift ^ z >> 2 * shift
    return z - np.uint64(_MIX_INCREMENT)


def _sizes(arrays: Arrays, factors: Factors, factor: str) -> list[int]:
    return [array.shape[factors[name].index(factor)] for name, array in arrays.items() if factor in factors[name]]
