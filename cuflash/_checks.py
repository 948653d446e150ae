"""Checks the values of lengths, tables, positions and scales, as far as the host knows them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuflash._cpu.blocks import FAR
from cuflash._cpu.cache import Tokens, capacity, new_tokens
from cuflash._problem import Append, Decode, Merge, Problem
from cuflash._settings import show
from cuflash._validate import Validated
from cuflash._validate.common import divides
from cuflash._values import LENGTHS

Values = Mapping[str, NDArray[Any]]
_SCALES = ("k_scale", "v_scale")
_ABOUT_TOKENS = ("block_table", "positions", "range_start", "range_stop")


def checked_names(validated: Validated) -> list[str]:
    """The arrays whose values `check_values` reads."""
    cached = isinstance(validated.problem, (Decode, Append))
    return [name for name in (*LENGTHS, *(_SCALES + _ABOUT_TOKENS) * cached) if name in validated.arrays]


def check_values(known: Values, validated: Validated, *, strict: bool) -> None:
    """`strict` also reports what has a defined effect: pages outside the pool, and rows that do not fit.

    It needs all of `checked_names` to be known.
    """
    problem = validated.problem
    for name, values in known.items():
        if name in LENGTHS:
            _check_lengths(name, values.ravel().tolist(), validated)
        elif name in _SCALES and not all(0 < scale < math.inf for scale in values.ravel().tolist()):
            raise ValueError(f"{name} must be finite and above 0, got {show(values.tolist())}")
    if not isinstance(problem, (Decode, Append)) or not (strict or "cos" in problem.arrays):
        return
    needed = ("cu_seqlens_q", "cu_seqlens", *(["positions"] if "positions" in problem.arrays else LENGTHS))
    if any(name in validated.arrays and name not in known for name in needed):
        return
    arrays = {name: validated.canonical(name, values) for name, values in known.items()}
    tokens = new_tokens(problem, {"start": np.zeros(1), "kv_lens": arrays.get("cache_lens", np.array(FAR)), **arrays})
    if "cos" in problem.arrays:
        _check_positions(problem, arrays, tokens)
    if strict and isinstance(problem, Append) and (end := tokens.slots.max(initial=-1) + 1) > capacity(problem):
        raise ValueError(f"start plus the new rows must fit the cache's capacity, {capacity(problem)}; got {end}")
    if strict and "block_table" in arrays:
        _check_pages(problem, arrays, tokens)


def _check_lengths(name: str, entries: list[int], validated: Validated) -> None:
    problem = validated.problem
    assert not isinstance(problem, Merge)
    if name == "start":
        if min(entries, default=0) < 0:
            raise ValueError(f"start must be at least 0, got {min(entries)}")
        return
    if isinstance(problem, Append):
        limit, what = problem.arrays["new_k"].shape[0], "k's length"
    elif name in ("q_lens", "cu_seqlens_q"):
        limit, what = problem.q_length, "q's length"
    else:
        limit, what = problem.kv_length, "the cache's capacity" if name == "cache_lens" else "k's length"
    if entries and not 0 <= min(entries) <= max(entries) <= limit:
        wrong = min(entries) if min(entries) < 0 else max(entries)
        raise ValueError(
            f"{name} must lie between 0 and {what}, {limit}; got {wrong}{_layout_hint(name, entries, validated)}"
        )
    if name.startswith("cu_") and entries != sorted(entries):
        raise ValueError(f"{name} must hold offsets that never decrease, such as [0, 3, 8]; got {show(entries)}")


def _layout_hint(name: str, lengths: list[int], validated: Validated) -> str:
    """In the other layout, the heads are the sequence."""
    problem = validated.problem
    if type(problem) is not Problem or not problem.batch_shape or not divides(problem.kv_length, problem.q_length):
        return ""
    fits = min(lengths) >= 0 and max(lengths) <= (problem.q_heads if name == "q_lens" else problem.kv_heads)
    return f'. The shapes would fit layout="{"bshd" if validated.swapped else "bhsd"}"' if fits else ""


def _check_positions(problem: Decode | Append, arrays: Values, tokens: Tokens) -> None:
    length = problem.arrays["cos"].shape[0]
    if "positions" in arrays:
        positions = tokens.of(arrays["positions"])
    else:  # An idle sequence's query stands before slot 0, and a row that does not fit is dropped.
        positions = tokens.slots[(tokens.slots >= 0) & (tokens.slots < capacity(problem))]
    outside = positions[(positions < 0) | (positions >= length)]
    if len(outside):
        raise ValueError(f"rotary's tables hold positions 0 to {length - 1}, but a token has position {outside[0]}")


def _check_pages(problem: Decode | Append, arrays: Values, tokens: Tokens) -> None:
    """Only the entries that the call uses: the rest of a table is often -1."""
    table, (pool, page_size) = arrays["block_table"], problem.arrays["k"].shape[:2]
    start, stop = tokens.slots, tokens.slots + 1
    if isinstance(problem, Decode):
        left, right = (FAR if side is None else min(side, FAR) for side in problem.window)
        lengths = np.broadcast_to(arrays.get("cache_lens", capacity(problem)), len(table))[tokens.sequences]
        start, stop = np.maximum(start - left, 0), np.minimum(stop + right, lengths)
        if "range_start" in arrays:
            start = np.maximum(start, tokens.of(arrays["range_start"]))
        if "range_stop" in arrays:
            stop = np.minimum(stop, tokens.of(arrays["range_stop"]))
    sequences, start, stop = (x[start < stop] for x in (tokens.sequences, start, stop))
    steps = np.zeros((len(table), table.shape[1] + 1), np.int64)
    np.add.at(steps, (sequences, start // max(page_size, 1)), 1)
    np.add.at(steps, (sequences, (stop - 1) // max(page_size, 1) + 1), -1)
    wrong = np.argwhere((steps.cumsum(1)[:, :-1] > 0) & ((table < 0) | (table >= pool)))
    if len(wrong):
        sequence, entry = wrong[0]
        raise ValueError(
            f"block_table[{sequence}, {entry}] is in use, so it must name one of the {pool} pages; "
            f"got {table[sequence, entry]}"
        )
