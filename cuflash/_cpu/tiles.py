"""What each option does to a tile of scores, `(sequences, q_heads, queries, keys)`. Both passes use it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cuflash import _dropout
from cuflash._cpu import cache
from cuflash._cpu.blocks import FAR, KEY_TILE, Array, Block, Rows

_HIDING_BIAS = -1e8
_FLOAT16_MIN = -65504.0  # the only dtype whose minimum is above that


class Tile(NamedTuple):
    keys: slice
    scores: Array  # -inf where hidden
    softcap_slope: Array | None  # the derivative of the capped scores
    keep: Array | None  # dropout's factor on each weight


def tiles(block: Block, queries: Rows, q: Array, k: Array) -> Iterator[Tile]:
    """The tiles in which one of `queries` sees a key."""
    call = block.call
    positions = np.arange(queries.span.start, queries.span.stop) + call.q_offsets[block.sequences, None]
    start, stop = _interval(block, queries, positions)
    seeing = start < stop
    if not seeing.any():
        return
    end = int(stop[seeing].max())
    for first in range(int(start[seeing].min()), end, KEY_TILE):
        keys = slice(first, min(first + KEY_TILE, end))
        if not (seeing & (start < keys.stop) & (stop > keys.start)).any():
            continue
        bias = _dense(block, "bias", queries, keys)
        mask = cache.visible(block, queries, keys) if call.cached else _dense(block, "mask", queries, keys)
        hidden = _hidden(start, stop, keys, mask, bias)
        if hidden.all():
            continue
        scores = block.product(q, k[:, :, keys].swapaxes(-1, -2))
        # Not before: products of 16-bit numbers are exact, so equal keys tie however large their scores are.
        scores *= float(call.problem.scale)
        softcap_slope = _softcap(scores, call.problem.softcap, call.problem.backward)
        if bias is not None:
            scores += bias.astype(call.dtype, copy=False)
        if "alibi_slopes" in call.arrays:
            scores -= _alibi(block, positions, keys)
        if hidden.any():
            np.copyto(scores, -np.inf, where=hidden)
        yield Tile(keys, scores, softcap_slope, _keep(block, queries, keys) if call.problem.dropout else None)


def sinks(block: Block) -> Array:
    """Each head's sink, `(q_heads, 1, 1)`. No sink is a sink of -inf."""
    given = np.broadcast_to(block.call.arrays.get("sinks", -np.inf), block.call.problem.q_heads)
    return given[block.q_heads, None, None].astype(block.call.dtype)


def dense_index(block: Block, array: Array, queries: Rows, keys: slice) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Where a tile lies in a mask or bias: indices into the batch axes, and slices of the rest.

    Axes of length 1 stay so, and if all sequences share the tile, it is named once.
    """
    batch = tuple(index % size for index, size in zip(block.batch_index, array.shape[:-3], strict=True))
    if all(size == 1 for size in array.shape[:-3]):
        batch = tuple(index[:1] for index in batch)
    spans = zip((block.q_heads, queries.span, keys), array.shape[-3:], strict=True)
    return batch, tuple(slice(None) if size == 1 else span for span, size in spans)


def _dense(block: Block, name: str, queries: Rows, keys: slice) -> Array | None:
    if name not in block.call.arrays:
        return None
    array = block.call.arrays[name]
    batch, spans = dense_index(block, array, queries, keys)
    return np.asarray(array[(*batch, *spans)])


def _interval(block: Block, queries: Rows, positions: Array) -> tuple[Array, Array]:
    """Each query's keys `start <= j < stop`, from the lengths, the window and the key range."""
    call = block.call
    start = np.zeros_like(positions)
    stop = np.where(queries.real, call.kv_lens[block.sequences, None], 0)
    left, right = call.problem.window
    if left is not None:
        start = np.maximum(start, positions - min(left, 2 * FAR))
    if right is not None:
        stop = np.minimum(stop, positions + min(right, 2 * FAR) + 1)

    def per_query(name: str) -> Array:
        return np.asarray(np.broadcast_to(call.arrays[name], call.arrays["q"].shape[:-2])[queries.at], np.int64)

    if "range_start" in call.arrays:
        start = np.maximum(start, per_query("range_start"))
    if "range_stop" in call.arrays:
        stop = np.minimum(stop, per_query("range_stop"))
    return start, stop


def _hidden(start: Array, stop: Array, keys: slice, mask: Array | None, bias: Array | None) -> Array:
    hidden: Any = np.False_
    if start.max() > keys.start or stop.min() < keys.stop:
        j = np.arange(keys.start, keys.stop)
        hidden = (j < start[:, None, :, None]) | (j >= stop[:, None, :, None])
    if mask is not None:
        hidden = hidden | (mask == 0)
    if bias is not None:
        limit = _FLOAT16_MIN if bias.dtype == np.float16 else _HIDING_BIAS
        # Widened, because bfloat16 cannot hold the limit.
        hidden = hidden | (bias.astype(np.promote_types(bias.dtype, np.float32), copy=False) <= limit)
    return np.asarray(hidden)


def _softcap(scores: Array, softcap: float | None, with_slope: bool) -> Array | None:
    """Cap `scores` in place, and give the derivative if asked."""
    if softcap is None:
        return None
    scores /= softcap
    np.tanh(scores, out=scores)
    slope = (1 - scores) * (1 + scores) if with_slope else None
    scores *= softcap
    return slope


def _alibi(block: Block, positions: Array, keys: slice) -> Array:
    problem, dtype = block.call.problem, block.call.dtype
    shape = problem.sequence_shape or (1,)
    slopes = np.broadcast_to(block.call.arrays["alibi_slopes"], (*shape, problem.q_heads))
    slopes = slopes[..., block.q_heads][np.unravel_index(block.sequences, shape)]
    distances = abs(positions[:, None, :, None] - np.arange(keys.start, keys.stop))
    return np.asarray(slopes[..., None, None].astype(dtype) * distances.astype(dtype))


def _keep(block: Block, queries: Rows, keys: slice) -> Array:
    dropout, seed = block.call.problem.dropout, block.call.arrays["seed"].item()
    i, j = np.arange(queries.span.start, queries.span.stop), np.arange(keys.start, keys.stop)
    heads = range(block.q_heads.start, block.q_heads.stop)
    kept = [[_dropout.keep_mask(dropout, seed, int(n), head, i, j) for head in heads] for n in block.sequences]
    return np.asarray(np.array(kept, block.call.dtype) * _dropout.keep_scale(dropout))
