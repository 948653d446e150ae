"""The checks of `attention` and `attention_backward`."""

import math

from cuflash._problem import ArraySpec, Problem
from cuflash._settings import Settings
from cuflash._validate.common import (
    IN_LAYOUT,
    Specs,
    Validated,
    canonical_option,
    canonical_tensor,
    check_dtypes,
    check_head_size,
    check_offsets,
    divides,
    forward_results,
)


def validate(given: Specs, settings: Settings, mirror_strides: bool) -> Validated:
    try:
        validated = _validate(given, settings, mirror_strides)
    except ValueError as error:
        other = "bhsd" if settings.layout == "bshd" else "bshd"
        if not _is_valid(given, settings._replace(layout=other)):
            raise
        raise ValueError(f'{error}. The shapes would fit layout="{other}"') from None
    _check_alignment(given, settings, Problem(validated.problem.arrays, scale=1.0))  # never the layout's fault
    return validated


def _is_valid(given: Specs, settings: Settings) -> bool:
    try:
        _validate(given, settings, mirror_strides=False)
    except (TypeError, ValueError):
        return False
    return True


def _validate(given: Specs, settings: Settings, mirror_strides: bool) -> Validated:
    check_dtypes(given)
    q, k, v = (given[name].dtype for name in ("q", "k", "v"))
    if not q == k == v:
        raise TypeError(f"q, k and v must have one dtype, got {q}, {k} and {v}")
    _check_ranks(given)
    heads_first = settings.layout == "bhsd" and len(given["q"].shape) > 3
    arrays = {name: canonical_tensor(given[name], heads_first) for name in ("q", "k", "v")}
    _check_tensors(given, arrays)
    if "cu_seqlens_q" in given:
        _check_packing(given)
        arrays.update(cu_seqlens_q=given["cu_seqlens_q"], cu_seqlens_k=given["cu_seqlens_k"])
    sizes = Problem(arrays, scale=1.0)
    _check_combination(given, settings)

    results = _results(given, settings, sizes, mirror_strides)
    for name, spec in (*given.items(), *results.items()):
        if name in IN_LAYOUT:
            arrays[name] = canonical_tensor(spec, heads_first)
        elif name not in arrays:
            arrays[name] = canonical_option(name, spec, sizes)
    problem = Problem(
        arrays={name: arrays[name] for name in (*given, *results)},
        scale=1 / math.sqrt(sizes.head_size) if settings.scale is None else settings.scale,
        window=settings.window,
        softcap=settings.softcap,
        dropout=settings.dropout,
        deterministic=settings.deterministic,
        backend=settings.backend,
    )
    overwritten = ("out",) if "out" in given and "dout" not in given else ()
    return Validated(problem, problem.arrays, results, IN_LAYOUT if heads_first else frozenset(), overwritten)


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


def _check_tensors(given: Specs, arrays: Specs) -> None:
    q, k, v = (arrays[name].shape for name in ("q", "k", "v"))
    if not q[:-3] == k[:-3] == v[:-3]:
        raise ValueError(f"q, k and v must have the same batch axes; {_shapes(given)}")
    if k[-3:-1] != v[-3:-1]:
        raise ValueError(f"k and v must have the same length and number of heads; {_shapes(given)}")
    if q[-1] != k[-1]:
        raise ValueError(f"q and k must have the same head size, their last axis; {_shapes(given)}")
    for name in ("q", "v"):
        check_head_size(name, given[name])
    if not divides(k[-2], q[-2]):
        raise ValueError(f"q's {q[-2]} heads must be a multiple of k's {k[-2]}; {_shapes(given)}")


def _check_packing(given: Specs) -> None:
    q_shape, k_shape = given["cu_seqlens_q"].shape, given["cu_seqlens_k"].shape
    check_offsets("cu_seqlens_q", given["cu_seqlens_q"])
    if k_shape != q_shape:
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's shape {q_shape}, got {k_shape}")
    for name in ("mask", "bias"):
        if name in given:
            raise ValueError(f"{name} cannot be used with packed input (cu_seqlens_q); pad the batch, or use key_range")


def _check_alignment(given: Specs, settings: Settings, sizes: Problem) -> None:
    positional = settings.window != (None, None) or "alibi_slopes" in given
    padded = "q_lens" in given or "kv_lens" in given
    if positional and padded and sizes.q_length != sizes.kv_length and "q_offset" not in given:
        raise ValueError(
            f"with q_lens or kv_lens, {sizes.q_length} queries on {sizes.kv_length} keys have no obvious alignment, so "
            "causal, window and alibi_slopes need q_offset: 0 aligns the first ones, kv_lens - q_lens the last ones"
        )


def _check_combination(given: Specs, settings: Settings) -> None:
    if settings.dropout and "seed" not in given:
        which = "the seed of the forward pass" if "dout" in given else "a seed: an int, an integer array or a JAX key"
        raise ValueError(f"dropout={settings.dropout} needs {which}, got seed=None")
    if settings.bias_grad and "bias" not in given:
        raise ValueError("bias_grad=True needs a bias, got bias=None")


def _results(given: Specs, settings: Settings, sizes: Problem, mirror_strides: bool) -> Specs:
    results = forward_results(given, sizes, settings.return_lse)
    if "dout" not in given:
        return results
    names = ["q", "k", "v", *["bias"] * settings.bias_grad, *["sinks"] * ("sinks" in given)]
    return {f"d{name}": _gradient(given[name], mirror_strides and name in IN_LAYOUT) for name in names}


def _gradient(spec: ArraySpec, mirror_strides: bool) -> ArraySpec:
    if not mirror_strides or spec.strides[-1] != 1 or min(spec.strides) <= 0:
        return ArraySpec.compact(spec.shape, spec.dtype)
    order = sorted(range(len(spec.shape)), key=lambda axis: -spec.strides[axis])
    dense = ArraySpec.compact(tuple(spec.shape[axis] for axis in order), spec.dtype).strides
    return ArraySpec(spec.shape, tuple(dense[order.index(axis)] for axis in range(len(order))), spec.dtype)


def _shapes(given: Specs) -> str:
    return f"got q {given['q'].shape}, k {given['k'].shape} and v {given['v'].shape}"
