"""KV caches: where a token lies, what it is stored as, and what `decode` may see of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from cuflash._cpu.blocks import FAR, Array, Block, Rows
from cuflash._problem import Append, Decode

Arrays = Mapping[str, Array]
_E4M3_MAX = 448.0
_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


class Tokens(NamedTuple):
    """A call's new tokens: `decode`'s queries, or `append`'s rows. Padding is left out."""

    at: tuple[Array, ...]  # into the batch and length axes
    shape: tuple[int, ...]  # of those axes
    sequences: Array
    slots: Array  # counted from the sequence's start

    def of(self, option: Array) -> Array:
        """Each token's entry of an option that has one per row."""
        return np.asarray(np.broadcast_to(option, self.shape)[self.at], np.int64)


def capacity(problem: Decode | Append) -> int:
    table = problem.arrays.get("block_table")
    return problem.arrays["k"].shape[1] * (table.shape[1] if table else 1)


def new_tokens(problem: Decode | Append, arrays: Arrays) -> Tokens:
    """Reads only lengths and offsets from `arrays`."""
    tensor, offsets = ("q", "cu_seqlens_q") if isinstance(problem, Decode) else ("new_k", "cu_seqlens")
    shape = problem.arrays[tensor].shape[:-2]
    if offsets in arrays:
        edges = arrays[offsets].astype(np.int64).clip(0, shape[0])
        counts = np.diff(edges).clip(0, None)
    else:
        counts = np.full(shape[0], shape[1])
    sequences = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    if isinstance(problem, Decode):
        first = np.asarray(arrays.get("kv_lens", FAR), np.int64).clip(0, capacity(problem)) - counts
    else:
        first = np.broadcast_to(arrays["start"].astype(np.int64).clip(0, FAR), counts.shape)
    at = (edges[sequences] + rows,) if offsets in arrays else (sequences, rows)
    return Tokens(at, shape, sequences, first[sequences] + rows)


def append(problem: Append, arrays: Arrays) -> None:
    tokens = new_tokens(problem, arrays)
    pages, places, present = _locate(arrays, tokens.sequences, tokens.slots, tokens.slots < capacity(problem))
    for name in ("k", "v"):
        rows = arrays[f"new_{name}"][tokens.at]
        if name == "k" and "cos" in arrays:
            rows = _rotated(rows, tokens, arrays, problem.rotary_interleaved)
        if "k_scale" in arrays:
            dtype = _working_dtype(rows)
            scaled = rows.astype(dtype) / arrays[f"{name}_scale"].astype(dtype)[:, None]
            rows = scaled.clip(-_E4M3_MAX, _E4M3_MAX).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        arrays[name][pages[present], places[present]] = rows[present]


def rotated_queries(problem: Decode, arrays: Arrays) -> Array:
    tokens, q = new_tokens(problem, arrays), arrays["q"].copy()
    q[tokens.at] = _rotated(q[tokens.at], tokens, arrays, problem.rotary_interleaved)
    return q


def load(block: Block, name: str) -> Array:
    """Like `Rows.load` on the block's keys. Slots that are unused or before the window are not read."""
    call, cache = block.call, block.call.arrays[name]
    sequences, slots = block.sequences[:, None], np.arange(call.kv_lens[block.sequences].max())
    wanted = slots < call.kv_lens[sequences]
    if (left := call.problem.window[0]) is not None:
        wanted &= slots >= call.q_offsets[sequences] - min(left, FAR)
    pages, places, present = _locate(call.arrays, sequences, slots, wanted)
    stored = cache[pages[present], places[present], block.kv_heads]
    if "k_scale" in call.arrays:
        scales = np.broadcast_to(call.arrays[f"{name}_scale"], cache.shape[2])[block.kv_heads, None]
        stored = _E4M3_VALUES[stored] * scales.astype(call.dtype)
    rows = np.zeros((len(sequences), stored.shape[1], len(slots), stored.shape[2]), call.dtype)
    rows.swapaxes(1, 2)[present] = stored
    return rows


def visible(block: Block, queries: Rows, keys: slice) -> Array:
    """The mask of a tile: its keys lie on a page of the pool, and the draft mask admits them."""
    call = block.call
    sequences, slots = block.sequences[:, None], np.arange(keys.start, keys.stop)
    mask = _locate(call.arrays, sequences, slots, np.True_)[2][:, None]
    draft = call.arrays.get("draft_mask")
    if draft is not None and draft.size:
        last = draft.shape[-1] - 1
        i, j = np.arange(queries.span.start, queries.span.stop)[:, None], (slots - call.q_offsets[sequences])[:, None]
        admitted = draft[sequences[..., None] % len(draft), i.clip(0, last), j.clip(0, last)] != 0
        mask = mask & (admitted | (i > last) | (j < 0) | (j > last))
    return mask[:, None]


def _locate(arrays: Arrays, sequences: Array, slots: Array, wanted: Any) -> tuple[Array, Array, Array]:
    """Indices into the cache's first two axes, and where they are wanted and in the pool. Wanted slots must fit."""
    sequences, slots, wanted = np.broadcast_arrays(sequences, slots, wanted)
    if "block_table" not in arrays:
        return sequences, slots, wanted
    pool, page_size = arrays["k"].shape[:2]
    entries, places = np.divmod(slots, max(page_size, 1))
    pages = np.full(slots.shape, -1)
    pages[wanted] = arrays["block_table"][sequences[wanted], entries[wanted]]
    return pages, places, (pages >= 0) & (pages < pool)


def _working_dtype(rows: Array) -> type[np.floating[Any]]:
    return np.float64 if rows.itemsize == 8 else np.float32


def _rotated(rows: Array, tokens: Tokens, arrays: Arrays, interleaved: bool) -> Array:
    """`rows` is `(tokens, heads, channels)`. The result is not yet rounded to its dtype."""
    length, pairs = arrays["cos"].shape
    positions = (tokens.of(arrays["positions"]) if "positions" in arrays else tokens.slots).clip(0, length - 1)
    rows = rows.astype(_working_dtype(rows))
    cos, sin = (arrays[name][positions, None].astype(rows.dtype) for name in ("cos", "sin"))
    turned = rows[..., : 2 * pairs]
    x, y = (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    x[...], y[...] = x * cos - y * sin, y * cos + x * sin
    return rows
