"""From the shapes and dtypes of a call's arrays to its `Problem`, or to an error that names the cause."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from cuflash._problem import ITEM_BYTES, ArraySpec, Problem
from cuflash._settings import Settings

Shape = tuple[int, ...]
Specs = Mapping[str, ArraySpec]

MAX_HEAD_SIZE = 512
FLOATS = ("float16", "bfloat16", "float32", "float64")
_INDICES = ("int32", "int64")
_DTYPES = {
    **dict.fromkeys(("q", "k", "v", "bias", "alibi_slopes", "sinks"), FLOATS),
    **dict.fromkeys(("q_offset", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k"), _INDICES),
    **dict.fromkeys(("range_start", "range_stop"), _INDICES),
    "mask": tuple(dtype for dtype in ITEM_BYTES if dtype not in FLOATS),
    "seed": (*_INDICES, "uint32", "uint64"),
}
_DTYPE_HINTS = {"mask": "; an additive mask goes in bias=", "bias": "; a boolean mask goes in mask="}
_LABELS = {"range_start": "key_range's start", "range_stop": "key_range's stop"}
IN_LAYOUT = frozenset(("q", "k", "v", "out", "dout", "dq", "dk", "dv"))


@dataclass(frozen=True)
class Validated:
    problem: Problem  # its arrays are the given ones, in order, and then `results`
    results: Specs  # the arrays to allocate, in the caller's axes
    heads_first: bool

    def canonical(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """A view of one of the caller's arrays in the problem's axes."""
        if self.heads_first and name in IN_LAYOUT:
            return array.swapaxes(-3, -2)
        return array.reshape(self.problem.arrays[name].shape)  # only axes of length 1 come and go


def label(name: str) -> str:
    """What the caller knows one of a problem's arrays as."""
    return _LABELS.get(name, name)


def validate(given: Specs, settings: Settings, *, mirror_strides: bool = False) -> Validated:
    """With `mirror_strides`, dq, dk and dv keep their inputs' order of axes in memory; else results are compact."""
    _check_dtypes(given)
    _check_ranks(given)
    heads_first = settings.layout == "bhsd" and len(given["q"].shape) > 3
    arrays = {name: _canonical_tensor(given[name], heads_first) for name in ("q", "k", "v")}
    _check_tensors(given, arrays, settings.layout)
    if "cu_seqlens_q" in given:
        _check_packing(given)
        arrays.update(cu_seqlens_q=given["cu_seqlens_q"], cu_seqlens_k=given["cu_seqlens_k"])
    sizes = Problem(arrays, scale=1.0)
    _check_combination(given, settings, sizes)

    results = _results(given, settings, sizes, mirror_strides)
    for name, spec in (*given.items(), *results.items()):
        if name in IN_LAYOUT:
            arrays[name] = _canonical_tensor(spec, heads_first)
        elif name not in arrays:
            arrays[name] = _canonical_option(name, spec, sizes)
    problem = Problem(
        arrays={name: arrays[name] for name in (*given, *results)},
        scale=1 / math.sqrt(sizes.head_size) if settings.scale is None else settings.scale,
        window=settings.window,
        softcap=settings.softcap,
        dropout=settings.dropout,
        deterministic=settings.deterministic,
        backend=settings.backend,
    )
    return Validated(problem, results, heads_first)


def _check_dtypes(given: Specs) -> None:
    for name, spec in given.items():
        if name in _DTYPES and spec.dtype not in _DTYPES[name]:
            *others, last = ("bool", "an integer type") if name == "mask" else _DTYPES[name]
            hint = _DTYPE_HINTS.get(name, "")
            raise TypeError(f"{label(name)} must have dtype {', '.join(others)} or {last}, got {spec.dtype}{hint}")
    q, k, v = (given[name].dtype for name in ("q", "k", "v"))
    if not q == k == v:
        raise TypeError(f"q, k and v must have one dtype, got {q}, {k} and {v}")


def _check_ranks(given: Specs) -> None:
    rank = len(given["q"].shape)
    if rank < 2 or any(len(given[name].shape) != rank for name in ("k", "v")):
        raise ValueError(f"q, k and v must have the same number of axes, at least 2; {_shapes(given)}")
    if "cu_seqlens_k" in given and "cu_seqlens_q" not in given:
        raise ValueError("cu_seqlens_k needs cu_seqlens_q, which is missing")
    if "cu_seqlens_q" in given and rank != 3:
        raise ValueError(f"with cu_seqlens_q, q, k and v must be packed as (total, heads, channels); {_shapes(given)}")
    if "cu_seqlens_q" not in given and rank == 3:
        raise ValueError(
            f"3-D arrays are ambiguous; {_shapes(given)}. For one sequence add a batch axis, q[None]. For one head "
            'add a head axis: q[:, :, None], or q[:, None] with layout="bhsd". For packed sequences give cu_seqlens_q'
        )


def _check_tensors(given: Specs, arrays: Specs, layout: str) -> None:
    q, k, v = (arrays[name].shape for name in ("q", "k", "v"))
    if not q[:-3] == k[:-3] == v[:-3]:
        raise ValueError(f"q, k and v must have the same batch axes; {_shapes(given)}")
    if k[-3:-1] != v[-3:-1]:
        raise ValueError(f"k and v must have the same length and number of heads; {_shapes(given)}")
    if q[-1] != k[-1]:
        raise ValueError(f"q and k must have the same head size, their last axis; {_shapes(given)}")
    for name, size in (("q", q[-1]), ("v", v[-1])):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ValueError(f"{name}'s head size must be from 1 to {MAX_HEAD_SIZE}, got {size}")
    if not _divides(k[-2], q[-2]):
        other = "bhsd" if layout == "bshd" else "bshd"
        hint = f'. The shapes would fit layout="{other}"' if len(q) > 3 and _divides(k[-3], q[-3]) else ""
        raise ValueError(f"q's {q[-2]} heads must be a multiple of k's {k[-2]}; {_shapes(given)}{hint}")


def _check_packing(given: Specs) -> None:
    q_shape, k_shape = given["cu_seqlens_q"].shape, given["cu_seqlens_k"].shape
    if len(q_shape) != 1 or q_shape == (0,):
        raise ValueError(f"cu_seqlens_q must have shape (n + 1,) for n sequences, got {q_shape}")
    if k_shape != q_shape:
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's shape {q_shape}, got {k_shape}")
    for name in ("mask", "bias"):
        if name in given:
            raise ValueError(f"{name} cannot be used with packed input (cu_seqlens_q); pad the batch, or use key_range")


def _check_combination(given: Specs, settings: Settings, sizes: Problem) -> None:
    positional = settings.window != (None, None) or "alibi_slopes" in given
    padded = "q_lens" in given or "kv_lens" in given
    if positional and padded and sizes.q_length != sizes.kv_length and "q_offset" not in given:
        raise ValueError(
            f"with q_lens or kv_lens, {sizes.q_length} queries on {sizes.kv_length} keys have no obvious alignment, so "
            "causal, window and alibi_slopes need q_offset: 0 aligns the first ones, kv_lens - q_lens the last ones"
        )
    if settings.dropout and "seed" not in given:
        which = "the seed of the forward pass" if "dout" in given else "a seed: an int, an integer array or a JAX key"
        raise ValueError(f"dropout={settings.dropout} needs {which}, got seed=None")
    if settings.bias_grad and "bias" not in given:
        raise ValueError("bias_grad=True needs a bias, got bias=None")


def _results(given: Specs, settings: Settings, sizes: Problem, mirror_strides: bool) -> Specs:
    """The arrays to allocate. Those that the caller brought along are checked instead."""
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

    if "dout" not in given:
        results = {} if "out" in given else {"out": out}
        return {**results, "lse": lse} if settings.return_lse else results
    names = ["q", "k", "v", *["bias"] * settings.bias_grad, *["sinks"] * ("sinks" in given)]
    return {f"d{name}": _gradient(given[name], mirror_strides and name in IN_LAYOUT) for name in names}


def _gradient(spec: ArraySpec, mirror_strides: bool) -> ArraySpec:
    if not mirror_strides or spec.strides[-1] != 1 or min(spec.strides) <= 0:
        return ArraySpec.compact(spec.shape, spec.dtype)
    order = sorted(range(len(spec.shape)), key=lambda axis: -spec.strides[axis])
    dense = ArraySpec.compact(tuple(spec.shape[axis] for axis in order), spec.dtype).strides
    return ArraySpec(spec.shape, tuple(dense[order.index(axis)] for axis in range(len(order))), spec.dtype)


def _canonical_tensor(spec: ArraySpec, heads_first: bool) -> ArraySpec:
    shape, strides = spec.shape, spec.strides
    if len(shape) == 2:
        return spec._replace(shape=(shape[0], 1, shape[1]), strides=(strides[0], strides[0], strides[1]))
    if heads_first:
        shape, strides = ((*axes[:-3], axes[-2], axes[-3], axes[-1]) for axes in (shape, strides))
    return spec._replace(shape=shape, strides=strides)


def _canonical_option(name: str, spec: ArraySpec, sizes: Problem) -> ArraySpec:
    shape, batch, sequences, heads = spec.shape, sizes.batch_shape, sizes.sequence_shape, sizes.q_heads
    full: Shape
    if name in ("mask", "bias", "dbias"):
        full = (*batch, heads, sizes.q_length, sizes.kv_length)
        fits = _broadcasts(shape, full) or _broadcasts(shape, full[-2:])
        expected = f"shape (Lq, Lk) = {full[-2:]} or (..., Hq, Lq, Lk) = {full}, where any axis may be 1"
    elif name in ("range_start", "range_stop"):
        full = (*batch, sizes.q_length)
        fits = shape == () or _broadcasts(shape, full)
        expected = f"one value, or shape (..., Lq) = {full}, where any axis may be 1"
    elif name in ("q_offset", "q_lens", "kv_lens"):
        full = sequences
        fits = shape in ((), full or (1,))
        expected = f"one value, or one per sequence: shape {full}"
    elif name == "alibi_slopes":
        full = (*sequences, heads)
        fits = shape in ((), (heads,)) or (_broadcasts(shape, full) and shape[-1] == heads)
        expected = f"shape (Hq,) = {(heads,)} or (..., Hq) = {full}"
    elif name in ("sinks", "dsinks"):
        full = (heads,)
        fits = (shape or (1,)) == full
        expected = f"shape (Hq,) = {full}"
    elif name == "seed":
        full, fits, expected = (), math.prod(shape) == 1, "one element"
    else:  # lse and dlse, whose shapes are known to be right
        return spec
    if not fits:
        raise ValueError(f"{label(name)} must have {expected}; got shape {shape}")
    return _with_rank(spec, len(full))


def _with_rank(spec: ArraySpec, rank: int) -> ArraySpec:
    """Adds or removes leading axes of length 1."""
    missing = rank - len(spec.shape)
    if missing < 0:
        return spec._replace(shape=spec.shape[-missing:], strides=spec.strides[-missing:])
    return spec._replace(shape=(1,) * missing + spec.shape, strides=(math.prod(spec.shape),) * missing + spec.strides)


def _broadcasts(shape: Shape, full: Shape) -> bool:
    return len(shape) == len(full) and all(size in (1, whole) for size, whole in zip(shape, full, strict=True))


def _divides(divisor: int, number: int) -> bool:
    return number % divisor == 0 if divisor else number == 0


def _shapes(given: Specs) -> str:
    return f"got q {given['q'].shape}, k {given['k'].shape} and v {given['v'].shape}"
