"""The backward pass: each tile's weights are recomputed from `lse`. Sums have a fixed order, so it is deterministic."""

import numpy as np

from cuflash._cpu.blocks import Array, Block, Call, Rows, as_channel
from cuflash._cpu.tiles import dense_index, sinks, tiles


def backward(call: Call) -> None:
    arrays = call.arrays
    # Padding belongs to no block, and keeps these zeros.
    for name in ("dq", "dk", "dv"):
        arrays[name][...] = 0
    dbias = np.zeros(arrays["dbias"].shape, call.dtype) if "dbias" in arrays else None
    dsinks = np.zeros(call.problem.q_heads)
    for block in call.blocks():
        _differentiate(block, dbias, dsinks)
    if dbias is not None:
        arrays["dbias"][...] = dbias
    if "dsinks" in arrays:
        arrays["dsinks"][...] = dsinks.sum() if arrays["dsinks"].size == 1 else dsinks


def _differentiate(block: Block, dbias: Array | None, dsinks: Array) -> None:
    arrays, dtype, scale = block.call.arrays, block.call.dtype, float(block.call.problem.scale)
    keys = block.keys()
    k, v = keys.load(arrays["k"], dtype), keys.load(arrays["v"], dtype)
    dk, dv = np.zeros_like(k), np.zeros_like(v)
    # A sink that takes nearly all the weight leaves a float16 `out` subnormal, and dout . out with few digits or none.
    refines_delta = "sinks" in arrays and block.call.problem.dtype == "float16"
    for queries in block.queries():
        q, dout = queries.load(arrays["q"], dtype), queries.load(arrays["dout"], dtype)
        lse = queries.load(as_channel(arrays["lse"]), dtype)
        stored = (dout * queries.load(arrays["out"], dtype)).sum(-1, keepdims=True)
        delta = stored - (queries.load(as_channel(arrays["dlse"]), dtype) if "dlse" in arrays else 0)
        # An empty row has no weights, and a loss on its lse of -inf may have sent back anything.
        empty = lse == -np.inf
        lse[empty] = delta[empty] = 0

        dq, recomputed = np.zeros_like(q), np.zeros_like(stored)
        for tile in tiles(block, queries, q, k):
            weights = _weights(np.subtract(tile.scores, lse, out=tile.scores))
            kept, dscores = weights, block.product(dout, v[:, :, tile.keys].swapaxes(-1, -2))
            if tile.keep is not None:
                kept = weights * tile.keep
                dscores *= tile.keep
            if refines_delta:
                recomputed += (weights * dscores).sum(-1, keepdims=True)
            dscores -= delta
            dscores *= weights
            if dbias is not None:
                _add_to_dbias(dbias, dscores, block, queries, tile.keys)
            if tile.softcap_slope is not None:
                dscores *= tile.softcap_slope
            dq += block.product(dscores, k[:, :, tile.keys])
            dk[:, :, tile.keys] += block.grouped(dscores).swapaxes(-1, -2) @ block.grouped(q)
            dv[:, :, tile.keys] += block.grouped(kept).swapaxes(-1, -2) @ block.grouped(dout)
        queries.store(arrays["dq"], dq * scale)

        if refines_delta:
            # A larger correction means that these keys are only a block of those that `out` came from.
            uncertainty = np.finfo(np.float16).smallest_subnormal * abs(dout).sum(-1, keepdims=True)
            delta += np.where(abs(recomputed - stored) <= uncertainty, recomputed - stored, 0)
        if "sinks" in arrays:
            dsinks[block.q_heads] -= (_weights(sinks(block) - lse) * delta).sum((0, 2, 3), np.float64)
    keys.store(arrays["dk"], dk * scale)
    keys.store(arrays["dv"], dv)


def _weights(logarithms: Array) -> Array:
    """Exponentiate in place. No weight exceeds 1, however a huge `lse` was rounded."""
    np.exp(np.minimum(logarithms, 0, out=logarithms), out=logarithms)
    return logarithms


def _add_to_dbias(dbias: Array, dscores: Array, block: Block, queries: Rows, keys: slice) -> None:
    batch, spans = dense_index(block, dbias, queries, keys)
    shared = tuple(axis for axis, size in enumerate((len(batch[0]), *dbias.shape[-3:])) if size == 1)
    # One sequence at a time, because several may name the same tile.
    for index, share in zip(zip(*batch, strict=True), dscores.sum(shared, keepdims=True), strict=True):
        dbias[(*index, *spans)] += share
