"""Cuts a problem into blocks of sequences and heads, and moves their rows in and out.

A NumPy call costs microseconds whatever its size, so short sequences are gathered, padded with zeros and worked
on together. Gathering also makes dense, padded and packed batches look alike to the rest of the backend.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuflash._problem import Decode, Problem

Array = NDArray[Any]

QUERY_TILE = 256
KEY_TILE = 512
_BLOCK_ELEMENTS = 1 << 18  # keeps a tile of scores in the second-level cache
_PER_ROW = {"q", "k", "v", "out", "dout", "dq", "dk", "dv", "lse", "dlse", "range_start", "range_stop"}
_PER_BATCH = _PER_ROW | {"mask", "bias", "dbias"}
FAR = 1 << 60  # beyond any position, and safe to add to one


class Call:
    """A problem's arrays, with at least one batch axis, and where each of its sequences lies."""

    def __init__(self, problem: Problem, arrays: Mapping[str, Array]) -> None:
        self.problem = problem
        self.dtype = np.dtype(np.float64 if problem.dtype == "float64" else np.float32)
        self.cached = isinstance(problem, Decode)
        unbatched = set() if problem.batch_shape else _PER_BATCH - {"k", "v"} if self.cached else _PER_BATCH
        self.arrays = {name: array[None] if name in unbatched else array for name, array in arrays.items()}
        self.count = math.prod(problem.sequence_shape)
        self.q_starts, q_sizes = self._extents("cu_seqlens_q", problem.q_length)
        self.k_starts, k_sizes = self._extents("cu_seqlens_k", problem.kv_length)
        self.q_lens = self._per_sequence("q_lens", q_sizes).clip(0, q_sizes)
        self.kv_lens = self._per_sequence("kv_lens", k_sizes).clip(0, k_sizes)
        self.q_offsets = self._per_sequence("q_offset", (self.kv_lens if self.cached else k_sizes) - q_sizes).clip(
            -FAR, FAR
        )

    def blocks(self) -> Iterator["Block"]:
        """Every sequence and head that has a query, longest first so that neighbours need little padding."""
        problem = self.problem
        if problem.q_heads == 0:
            return
        group, channels = problem.q_heads // problem.kv_heads, max(problem.head_size, problem.value_size)
        order = np.lexsort((-self.q_lens, -self.kv_lens))
        order = order[self.q_lens[order] > 0]
        q_lens, done = self.q_lens[order], 0
        while done < len(order):
            q_len, kv_len = int(q_lens[done]), int(self.kv_lens[order[done]])
            row_elements = group * max(min(kv_len, KEY_TILE), channels)
            query_tile = min(max(_BLOCK_ELEMENTS // row_elements, 16), QUERY_TILE)
            fitting = max(_BLOCK_ELEMENTS // max(min(q_len, query_tile) * row_elements, kv_len * channels), 1)
            heads, count = min(fitting, problem.kv_heads), max(fitting // problem.kv_heads, 1)
            much_longer = np.flatnonzero(q_lens[done : done + count] > max(2 * q_len, 16))
            count = int(much_longer[0]) if len(much_longer) else count
            if isinstance(problem, Decode) and problem.batch_invariant:
                count = 1  # A neighbour's padding would change the order of the sums.
            for first in range(0, problem.kv_heads, heads):
                last = min(first + heads, problem.kv_heads)
                sequences = order[done : done + count]
                yield Block(self, sequences, slice(first * group, last * group), slice(first, last), query_tile)
            done += count

    def _extents(self, name: str, length: int) -> tuple[Array, Array]:
        if name not in self.arrays:
            return np.zeros(self.count, np.int64), np.full(self.count, length, np.int64)
        edges = self.arrays[name].astype(np.int64).clip(0, length)
        return edges[:-1], np.diff(edges).clip(0, None)

    def _per_sequence(self, name: str, default: Array) -> Array:
        if name not in self.arrays:
            return default
        return np.broadcast_to(self.arrays[name], self.problem.sequence_shape).astype(np.int64).ravel()


class Rows(NamedTuple):
    """The same stretch of queries, or of keys, in each sequence of a block."""

    span: slice  # counted from each sequence's start
    at: tuple[Any, ...]  # into the batch and length axes; broadcasts to (sequences, rows)
    real: Array  # (sequences, rows): not padding
    heads: slice

    def load(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """From `(*batch, length, heads, channels)` to `(sequences, heads, rows, channels)`, with zeros as padding."""
        rows = array[(*self.at, self.heads)]
        rows[~self.real] = 0
        return np.ascontiguousarray(rows.swapaxes(1, 2), dtype)

    def store(self, array: Array, tile: Array) -> None:
        index: tuple[Any, ...] = tuple(np.broadcast_to(axis, self.real.shape)[self.real] for axis in self.at)
        array[(*index, self.heads)] = tile.swapaxes(1, 2)[self.real]


class Block:
    """Some sequences, and some KV heads with all their query heads."""

    def __init__(self, call: Call, sequences: Array, q_heads: slice, kv_heads: slice, query_tile: int) -> None:
        self.call, self.sequences, self.q_heads, self.kv_heads = call, sequences, q_heads, kv_heads
        self._query_tile = query_tile
        batch = call.problem.batch_shape
        self.batch_index = np.unravel_index(sequences, batch) if batch else (np.zeros_like(sequences),)

    def queries(self) -> Iterator[Rows]:
        length = int(self.call.q_lens[self.sequences].max())
        for first in range(0, length, self._query_tile):
            span = slice(first, min(first + self._query_tile, length))
            yield self._rows(span, self.call.q_starts, self.call.q_lens, self.q_heads)

    def keys(self) -> Rows:
        span = slice(0, int(self.call.kv_lens[self.sequences].max()))
        return self._rows(span, self.call.k_starts, self.call.kv_lens, self.kv_heads)

    def grouped(self, tile: Array) -> Array:
        """`(sequences, q_heads, rows, n)` with the query heads of each KV head stacked into one matrix."""
        return tile.reshape(len(tile), self.kv_heads.stop - self.kv_heads.start, -1, tile.shape[-1])

    def product(self, tile: Array, matrices: Array) -> Array:
        """Each query head's tile times its KV head's matrix."""
        return np.asarray(self.grouped(tile) @ matrices).reshape(*tile.shape[:-1], -1)

    def _rows(self, span: slice, starts: Array, lengths: Array, heads: slice) -> Rows:
        rows = np.arange(span.start, span.stop)
        real = rows < lengths[self.sequences, None]
        batch = (axis[:, None] for axis in self.batch_index)
        return Rows(span, (*batch, np.where(real, starts[self.sequences, None] + rows, 0)), real, heads)


def as_channel(statistic: Array) -> Array:
    """A view of `lse` or `dlse` in the axes of `out`, with one channel."""
    return statistic.swapaxes(-1, -2)[..., None]
