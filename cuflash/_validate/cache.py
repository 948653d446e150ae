"""The checks of `decode` and `append`."""

import math

import numpy as np

from cuflash._problem import Append, ArraySpec, Decode
from cuflash._settings import Settings
from cuflash._validate.common import (
    CACHES,
    FLOATS,
    FP8,
    Specs,
    Validated,
    canonical_option,
    canonical_tensor,
    check_cache_rank,
    check_dtypes,
    check_head_size,
    check_offsets,
    divides,
    forward_results,
    with_rank,
)

_SCALES = ("k_scale", "v_scale")
_PROBLEM_NAMES = {"k_cache": "k", "v_cache": "v", "cache_lens": "kv_lens", "k": "new_k", "v": "new_v"}
_UNIT_SCALE = ArraySpec.compact((1,), "float64")._replace(on_host=True)


def validate_decode(given: Specs, settings: Settings) -> Validated:
    sizes, swapped = _sizes(given, settings, ("q",), "cu_seqlens_q")
    if not divides(sizes.kv_heads, sizes.q_heads):
        hint = _layout_hint(given, settings, "q")
        raise ValueError(
            f"q's {sizes.q_heads} heads must be a multiple of k_cache's {sizes.kv_heads}; {_shapes(given)}{hint}"
        )
    results = forward_results(given, sizes, settings.return_lse)
    arrays = _canonical({**given, **results}, sizes, swapped)
    missing = _missing_scales(given)
    problem = Decode(
        arrays=_renamed({**arrays, **missing}),
        scale=1 / math.sqrt(sizes.head_size) if settings.scale is None else settings.scale,
        window=settings.window,
        softcap=settings.softcap,
        backend=settings.backend,
        rotary_interleaved=settings.rotary_interleaved,
        num_splits=settings.num_splits,
        batch_invariant=settings.batch_invariant,
    )
    return Validated(problem, arrays, results, swapped, ("out",) * ("out" in given), [np.ones(1) for _ in missing])


def validate_append(given: Specs, settings: Settings) -> Validated:
    sizes, swapped = _sizes(given, settings, ("k", "v"), "cu_seqlens")
    if given["k"].shape[:-1] != given["v"].shape[:-1]:
        raise ValueError(f"k and v must have the same shape, but for the last axis; {_shapes(given)}")
    if given["v"].shape[-1] != sizes.value_size:
        raise ValueError(f"v and v_cache must have the same head size, their last axis; {_shapes(given)}")
    if sizes.q_heads != sizes.kv_heads:
        hint = _layout_hint(given, settings, "k")
        raise ValueError(f"k must have k_cache's {sizes.kv_heads} heads, got {sizes.q_heads}; {_shapes(given)}{hint}")
    arrays, missing = _canonical(given, sizes, swapped), _missing_scales(given)
    problem = Append(_renamed({**arrays, **missing}), settings.rotary_interleaved, settings.backend)
    return Validated(problem, arrays, {}, swapped, CACHES, [np.ones(1) for _ in missing])


def _sizes(given: Specs, settings: Settings, tensors: tuple[str, ...], offsets: str) -> tuple[Decode, frozenset[str]]:
    """Checks the cache against the new tokens' `tensors`. The first of those plays q in the sizes."""
    _check_dtypes(given, tensors)
    _check_ranks(given, tensors, offsets)
    first, packed = tensors[0], offsets in given
    swapped = frozenset(() if settings.layout == "bshd" else CACHES if packed else (*CACHES, *tensors, "out"))
    roles = {"q": first, "k": "k_cache", "v": "v_cache"}
    arrays = {role: canonical_tensor(given[name], name in swapped) for role, name in roles.items()}
    if packed:
        check_offsets(offsets, given[offsets])
        arrays["cu_seqlens_q"] = given[offsets]
    sizes = Decode(arrays, scale=1.0)

    if given["k_cache"].shape[:-1] != given["v_cache"].shape[:-1]:
        raise ValueError(f"k_cache and v_cache must have the same shape, but for the last axis; {_shapes(given)}")
    if given["k_cache"].shape[-1] != sizes.head_size:
        raise ValueError(f"{first} and k_cache must have the same head size, their last axis; {_shapes(given)}")
    for name in CACHES:
        check_head_size(name, given[name])
    (sequences,) = sizes.sequence_shape
    if "block_table" in given:
        shape = given["block_table"].shape
        if len(shape) != 2 or shape[0] != sequences:
            raise ValueError(f"block_table must have shape ({sequences}, max_pages), a row per sequence; got {shape}")
    elif given["k_cache"].shape[0] != sequences:
        raise ValueError(
            f"a dense cache must have one entry for each of the {sequences} sequences, and a paged one needs "
            f"block_table; {_shapes(given)}"
        )
    _check_rotary(given, settings, sizes.head_size)
    return sizes, swapped


def _check_dtypes(given: Specs, tensors: tuple[str, ...]) -> None:
    check_dtypes(given)
    dtype, scales = given["k_cache"].dtype, [name for name in _SCALES if name in given]
    for first, second in (CACHES, (tensors[0], tensors[-1])):
        if given[first].dtype != given[second].dtype:
            raise TypeError(
                f"{first} and {second} must have one dtype, got {given[first].dtype} and {given[second].dtype}"
            )
    if dtype == "uint8" and not scales:
        raise TypeError("a uint8 k_cache is read as fp8 (e4m3) only if it comes with k_scale and v_scale; got neither")
    if dtype in FLOATS and scales:
        raise ValueError(f"{scales[0]} is only for an fp8 cache ({FP8} or uint8), but k_cache has dtype {dtype}")
    if dtype in FLOATS and given[tensors[0]].dtype != dtype:
        raise TypeError(f"{tensors[0]} must have the cache's dtype, {dtype}, got {given[tensors[0]].dtype}")


def _check_ranks(given: Specs, tensors: tuple[str, ...], offsets: str) -> None:
    for name in CACHES:
        check_cache_rank(name, given[name].shape)
    for name in tensors:
        rank = len(given[name].shape)
        if offsets in given and rank != 3:
            raise ValueError(f"with {offsets}, {name} must be packed as (total, heads, channels); {_shapes(given)}")
        if offsets not in given and rank != 4:
            hint = (
                f". For one token per sequence add a length axis: {name}[:, None], or {name}[:, :, None] with "
                f'layout="bhsd". For packed sequences give {offsets}'
            )
            raise ValueError(f"{name} must have 4 axes, (B, L, H, D); {_shapes(given)}{hint if rank == 3 else ''}")


def _check_rotary(given: Specs, settings: Settings, head_size: int) -> None:
    if "cos" not in given:
        if "positions" in given:
            raise ValueError("positions only says how far to rotate, so it needs rotary=(cos, sin); got rotary=None")
        if settings.rotary_interleaved:
            raise ValueError(
                "rotary_interleaved only says how to rotate, so it needs rotary=(cos, sin); got rotary=None"
            )
        return
    cos, sin = given["cos"].shape, given["sin"].shape
    if cos != sin or len(cos) != 2 or 0 in cos or 2 * cos[1] > head_size:
        raise ValueError(
            f"rotary's cos and sin must each have shape (positions, R / 2), with a position or more and R from 2 to "
            f"the head size, {head_size}; got {cos} and {sin}"
        )


def _canonical(given: Specs, sizes: Decode, swapped: frozenset[str]) -> Specs:
    arrays = {}
    for name, spec in given.items():
        if name in (*CACHES, "q", "k", "v", "out"):
            stored = spec._replace(dtype="uint8") if spec.dtype == FP8 else spec
            arrays[name] = canonical_tensor(stored, name in swapped)
        elif name == "draft_mask":
            arrays[name] = _canonical_draft_mask(spec, sizes)
        else:
            arrays[name] = canonical_option(name, spec, sizes)
    return arrays


def _canonical_draft_mask(spec: ArraySpec, sizes: Decode) -> ArraySpec:
    (sequences,) = sizes.sequence_shape
    side = spec.shape[-1] if sizes.packed and spec.shape else sizes.q_length
    if spec.shape not in ((sequences, side, side), (1, side, side), (side, side)):
        form = f"({sequences}, n, n)" if sizes.packed else f"(B, Lq, Lq) = {(sequences, side, side)}"
        raise ValueError(f"draft_mask must have shape {form}, where the first axis may be 1; got {spec.shape}")
    return with_rank(spec, 3)


def _missing_scales(given: Specs) -> Specs:
    return {name: _UNIT_SCALE for name in _SCALES if name not in given and given["k_cache"].dtype not in FLOATS}


def _renamed(arrays: Specs) -> Specs:
    return {_PROBLEM_NAMES.get(name, name): spec for name, spec in arrays.items()}


def _layout_hint(given: Specs, settings: Settings, first: str) -> str:
    other, axis = ("bhsd", 1) if settings.layout == "bshd" else ("bshd", 2)
    shape = given[first].shape
    fits = divides(given["k_cache"].shape[axis], shape[axis if len(shape) == 4 else 1])
    return f'. The shapes would fit layout="{other}"' if fits else ""


def _shapes(given: Specs) -> str:
    return "got " + ", ".join(f"{name} {given[name].shape}" for name in ("q", "k", "v", *CACHES) if name in given)
