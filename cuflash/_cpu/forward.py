"""The forward pass: online softmax over one tile of keys at a time."""

import numpy as np

from cuflash._cpu import cache
from cuflash._cpu.blocks import Array, Block, Call, Rows, as_channel
from cuflash._cpu.tiles import sinks, tiles


def forward(call: Call) -> None:
    arrays = call.arrays
    # Padding belongs to no block, and keeps these values.
    arrays["out"][...] = 0
    if "lse" in arrays:
        arrays["lse"][...] = arrays["sinks"][:, None] if "sinks" in arrays else -np.inf
    for block in call.blocks():
        if call.cached:
            k, v = cache.load(block, "k"), cache.load(block, "v")
        else:
            keys = block.keys()
            k, v = keys.load(arrays["k"], call.dtype), keys.load(arrays["v"], call.dtype)
        for queries in block.queries():
            out, lse = _attend(block, queries, k, v)
            queries.store(arrays["out"], out)
            if "lse" in arrays:
                queries.store(as_channel(arrays["lse"]), lse)


def _attend(block: Block, queries: Rows, k: Array, v: Array) -> tuple[Array, Array]:
    call = block.call
    q = queries.load(call.arrays["q"], call.dtype)
    out = np.zeros((*q.shape[:-1], v.shape[-1]), call.dtype)
    # A sink is a first key whose value is zero.
    row_max = np.broadcast_to(sinks(block), (*q.shape[:-1], 1))
    row_sum = (row_max > -np.inf).astype(call.dtype)
    for tile in tiles(block, queries, q, k):
        new_max = np.maximum(row_max, tile.scores.max(-1, keepdims=True))
        shift = np.where(new_max == -np.inf, 0, new_max)
        correction, row_max = np.exp(row_max - shift), new_max
        weights = np.exp(np.subtract(tile.scores, shift, out=tile.scores), out=tile.scores)
        row_sum = row_sum * correction + weights.sum(-1, keepdims=True)
        if tile.keep is not None:
            weights *= tile.keep
        out *= correction
        out += block.product(weights, v[:, :, tile.keys])
    return np.where(row_sum == 0, 0, out / row_sum), row_max + np.log(row_sum)
