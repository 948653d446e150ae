"""What the functions' checks share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuflash._problem import ITEM_BYTES, Append, ArraySpec, Merge, Problem

Shape = tuple[int, ...]
Specs = Mapping[str, ArraySpec]
AnyProblem = Problem | Append | Merge

MAX_HEAD_SIZE = 512
FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = "float8_e4m3fn"
CACHES = ("k_cache", "v_cache")
IN_LAYOUT = frozenset(("q", "k", "v", "out", "dout", "dq", "dk", "dv"))
_INDICES = ("int32", "int64")
_MASKS = ("mask", "draft_mask")
_DTYPES = {
    **dict.fromkeys(("q", "k", "v", "bias", "alibi_slopes", "sinks", "cos", "sin", "k_scale", "v_scale"), FLOATS),
    **dict.fromkeys(("q_offset", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k"), _INDICES),
    **dict.fromkeys(("range_start", "range_stop"), _INDICES),
    **dict.fromkeys(("cache_lens", "block_table", "start", "cu_seqlens", "positions"), _INDICES),
    **dict.fromkeys(_MASKS, tuple(dtype for dtype in ITEM_BYTES if dtype not in FLOATS)),
    **dict.fromkeys(CACHES, (*FLOATS, FP8, "uint8")),
    "seed": (*_INDICES, "uint32", "uint64"),
}
_DTYPE_HINTS = {"mask": "; an additive mask goes in bias=", "bias": "; a boolean mask goes in mask="}
_LABELS = {
    "range_start": "key_range's start",
    "range_stop": "key_range's stop",
    "cos": "rotary's cos",
    "sin": "rotary's sin",
}


@dataclass(frozen=True)
class Validated:
    """The problem's arrays are the given ones, in order, then `results`, then `constants`."""

    problem: AnyProblem
    arrays: Specs  # the problem's, without the constants, and by the caller's names
    results: Specs  # the arrays to allocate, in the caller's axes
    swapped: frozenset[str]  # those that the caller has with heads before the sequence
    overwritten: tuple[str, ...] = ()  # the given arrays that are written to, and so returned
    constants: list[NDArray[Any]] = field(default_factory=list)  # defaults that the problem lists, on the host

    def canonical(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """A view of one of the caller's arrays in the problem's axes."""
        if name in CACHES and array.itemsize == 1:
            array = array.view(np.uint8)
        if name in self.swapped:
            return array.swapaxes(-3, -2)
        return array.reshape(self.arrays[name].shape)  # only axes of length 1 come and go

    def views(self, arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """The problem's values, from the caller's arrays and the results."""
        return [*(self.canonical(name, arrays[name]) for name in self.arrays), *self.constants]


def label(name: str) -> str:
    """How a message calls one of a call's arrays."""
    return _LABELS.get(name) or re.sub(r"^(out|lse)(\d+)$", r"\1s[\2]", name)


def check_dtypes(given: Specs) -> None:
    for name, spec in given.items():
        if name in _DTYPES and spec.dtype not in _DTYPES[name]:
            *others, last = ("bool", "an integer type") if name in _MASKS else _DTYPES[name]
            hint = _DTYPE_HINTS.get(name, "")
            raise TypeError(f"{label(name)} must have dtype {', '.join(others)} or {last}, got {spec.dtype}{hint}")


def check_head_size(name: str, spec: ArraySpec) -> None:
    if not 1 <= spec.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"{label(name)}'s head size must be from 1 to {MAX_HEAD_SIZE}, got {spec.shape[-1]}")


def check_cache_rank(name: str, shape: Shape) -> None:
    if len(shape) != 4:
        raise ValueError(
            f"{name} must have 4 axes: (B, capacity, Hkv, D), or paged (pages, page_size, Hkv, D); got {shape}"
        )


def check_offsets(name: str, spec: ArraySpec) -> None:
    if len(spec.shape) != 1 or spec.shape == (0,):
        raise ValueError(f"{name} must have shape (n + 1,) for n sequences, got {spec.shape}")


def forward_results(given: Specs, sizes: Problem, return_lse: bool) -> Specs:
    """What a forward pass has to allocate. Arrays of those shapes that the caller brought along are checked."""
    q = given["q"]
    out = ArraySpec.compact((*q.shape[:-1], sizes.value_size), q.dtype)
    rows = (*sizes.batch_shape, sizes.q_heads, sizes.q_length)
    lse = ArraySpec.compact(rows, "float64" if q.dtype == "float64" else "float32")
    for name, expected in (("out", out), ("dout", out), ("lse", lse), ("dlse", lse)):
        spec = given.get(name, expected)
        if spec.shape != expected.shape:
            raise ValueError(f"{name} must have shape {expected.shape}, got {spec.shape}")
        if spec.dtype != expected.dtype:
            raise TypeError(f"{name} must have dtype {expected.dtype} when q has {q.dtype}, got {spec.dtype}")
    results = {} if "out" in given else {"out": out}
    return {**results, "lse": lse} if return_lse else results


def canonical_tensor(spec: ArraySpec, heads_first: bool) -> ArraySpec:
    shape, strides = spec.shape, spec.strides
    if len(shape) == 2:
        return spec._replace(shape=(shape[0], 1, shape[1]), strides=(strides[0], strides[0], strides[1]))
    if heads_first:
        shape, strides = ((*axes[:-3], axes[-2], axes[-3], axes[-1]) for axes in (shape, strides))
    return spec._replace(shape=shape, strides=strides)


def canonical_option(name: str, spec: ArraySpec, sizes: Problem) -> ArraySpec:
    shape, batch, sequences, heads = spec.shape, sizes.batch_shape, sizes.sequence_shape, sizes.q_heads
    full: Shape
    if name in ("mask", "bias", "dbias"):
        full = (*batch, heads, sizes.q_length, sizes.kv_length)
        fits = broadcasts(shape, full) or broadcasts(shape, full[-2:])
        expected = f"shape (Lq, Lk) = {full[-2:]} or (..., Hq, Lq, Lk) = {full}, where any axis may be 1"
    elif name in ("range_start", "range_stop", "positions"):
        full = (*batch, sizes.q_length)
        fits = shape == () or broadcasts(shape, full)
        expected = f"one value, or shape (..., Lq) = {full}, where any axis may be 1"
    elif name in ("q_offset", "q_lens", "kv_lens", "cache_lens", "start"):
        full = sequences
        fits = shape in ((), full or (1,))
        expected = f"one value, or one per sequence: shape {full}"
    elif name == "alibi_slopes":
        full = (*sequences, heads)
        fits = shape in ((), (heads,)) or (broadcasts(shape, full) and shape[-1] == heads)
        expected = f"shape (Hq,) = {(heads,)} or (..., Hq) = {full}"
    elif name in ("sinks", "dsinks"):
        full = (heads,)
        fits = (shape or (1,)) == full
        expected = f"shape (Hq,) = {full}"
    elif name in ("k_scale", "v_scale"):
        full = (sizes.kv_heads,)
        fits = shape in ((), (1,), full)
        expected = f"one value, or one per KV head: shape {full}"
    elif name == "seed":
        full, fits, expected = (), math.prod(shape) == 1, "one element"
    else:  # Its shape is known to be right.
        return spec
    if not fits:
        raise ValueError(f"{label(name)} must have {expected}; got shape {shape}")
    return with_rank(spec, len(full))


def with_rank(spec: ArraySpec, rank: int) -> ArraySpec:
    """Adds or removes leading axes of length 1."""
    missing = rank - len(spec.shape)
    if missing < 0:
        return spec._replace(shape=spec.shape[-missing:], strides=spec.strides[-missing:])
    return spec._replace(shape=(1,) * missing + spec.shape, strides=(math.prod(spec.shape),) * missing + spec.strides)


def broadcasts(shape: Shape, full: Shape) -> bool:
    return len(shape) == len(full) and all(size in (1, whole) for size, whole in zip(shape, full, strict=True))


def divides(divisor: int, number: int) -> bool:
    return number % divisor == 0 if divisor else number == 0
