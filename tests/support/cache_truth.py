"""What `decode`, `append` and `merge` must give, worked out a sequence at a time with `cuflash.reference`."""

import ml_dtypes
import numpy as np

from support.accuracy import Truth

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def check_decode(backend, *arrays, normal=True, **options):
    """Hold the backend to attention's accuracy, and return out and lse by name."""
    out, lse = backend.decode(*arrays, return_lse=True, **options)
    assert_decoded(out, lse, *arrays, normal=normal, **options)
    return {"out": out, "lse": lse}


def assert_decoded(out, lse, q, k_cache, v_cache, cache_lens=None, *, normal=True, **options):
    assert (out.shape, out.dtype) == ((*q.shape[:-1], v_cache.shape[-1]), q.dtype)
    assert lse.dtype == (np.float64 if q.dtype == np.float64 else np.float32)
    q, out, k_cache, v_cache = _length_first(options, q, out, k_cache, v_cache)
    rows, table = _rows(q, options.get("cu_seqlens_q")), _table(k_cache, options)
    lse, padding = lse.swapaxes(-1, -2), np.ones(q.shape[:-2], bool)
    page_size = k_cache.shape[1]
    capacity = table.shape[1] * page_size
    lengths = np.broadcast_to(capacity if cache_lens is None else cache_lens, len(rows)).clip(0, capacity)
    for sequence, (at, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        padding[at] = False

        def per_row(option, at=at):
            return None if option is None else np.broadcast_to(option, q.shape[:-2])[at]

        count = len(q[at])
        queries = _rotate(q[at], length - count + np.arange(count), per_row(options.get("positions")), options)
        pages, places = table[sequence, np.arange(length) // page_size], np.arange(length) % page_size
        present = (pages >= 0) & (pages < len(k_cache))
        k, v = (np.zeros((length, *cache.shape[2:])) for cache in (k_cache, v_cache))
        for values, cache, scale in ((k, k_cache, "k_scale"), (v, v_cache, "v_scale")):
            values[present] = _values(cache[pages[present], places[present]]) * _scale(options, scale)

        same = {name: options[name] for name in ("scale", "window", "softcap", "sinks") if name in options}
        if "key_range" in options:
            same["key_range"] = tuple(map(per_row, options["key_range"]))
        if "alibi_slopes" in options:
            same["alibi_slopes"] = np.broadcast_to(options["alibi_slopes"], (len(rows), q.shape[-2]))[sequence]
        mask = present & _drafted(options.get("draft_mask"), sequence, count, length)
        truth = Truth(
            queries.astype(q.dtype)[None], k[None], v[None], causal=options.get("causal", True), mask=mask, **same
        )
        assert not np.isnan(truth.exact["out"]).any(), "the test lets a NaN be seen"
        try:
            truth.check({"out": out[at][None], "lse": lse[at].T[None]}, normal=normal)
        except AssertionError as error:
            raise AssertionError(f"sequence {sequence}, {count} queries on {length} keys: {error}") from None
    assert not out[padding].any(), "rows outside the offsets must be 0"
    expected = np.broadcast_to(np.asarray(options.get("sinks", -np.inf), np.float64), lse[padding].shape)
    np.testing.assert_allclose(lse[padding], expected, rtol=1e-6, atol=1e-6)


def check_append(backend, k_cache, v_cache, k, v, start, **options):
    """The new rows are right, and no other byte of the caches' buffers has changed."""
    caches = {"k": k_cache, "v": v_cache}
    before = {name: cache.copy() for name, cache in caches.items()}
    buffers = [(buffer, buffer.copy()) for buffer in map(_buffer, caches.values())]
    backend.append(k_cache, v_cache, k, v, start, **options)
    after = {name: cache.copy() for name, cache in caches.items()}
    assert_appended(after["k"], after["v"], before["k"], before["v"], k, v, start, **options)
    k_cache[...], v_cache[...] = before.values()
    assert all(now.tobytes() == then.tobytes() for now, then in buffers), "a byte between the elements has changed"
    k_cache[...], v_cache[...] = after.values()


def assert_appended(k_after, v_after, k_before, v_before, k, v, start, **options):
    for name, arrays in (("k", (k_after, k_before, k)), ("v", (v_after, v_before, v))):
        after, before, new = _length_first(options, *arrays)
        rows, table, page_size = _rows(new, options.get("cu_seqlens")), _table(after, options), after.shape[1]
        exact, slack = np.zeros(after.shape), np.zeros(after.shape)
        written, rotates = np.zeros(after.shape[:2], bool), name == "k" and "rotary" in options
        for sequence, (at, first) in enumerate(zip(rows, np.broadcast_to(start, len(rows)).tolist(), strict=True)):
            slots = min(max(first, 0), 2**40) + np.arange(len(new[at]))
            positions = np.broadcast_to(options["positions"], new.shape[:-2])[at] if "positions" in options else None
            values = _rotate(new[at], slots, positions, options if rotates else {}) / _scale(options, f"{name}_scale")
            for slot, value in zip(slots.tolist(), values, strict=True):
                if slot < table.shape[1] * page_size and 0 <= (page := table[sequence, slot // page_size]) < len(after):
                    written[page, slot % page_size], exact[page, slot % page_size] = True, value
                    slack[page, slot % page_size] = abs(value).max(-1, keepdims=True) * rotates
        assert after[~written].tobytes() == before[~written].tobytes(), f"{name}_cache has changed in other slots"
        found, exact = _values(after[written]), exact[written]
        if after.itemsize == 1:
            exact = exact.clip(-448, 448)
        # As near as the dtype allows, but for the rounding of the arithmetic in float32 or float64.
        dtype = FP8 if after.itemsize == 1 else after.dtype
        arithmetic = (slack[written] + abs(exact) * (dtype == FP8)) * (1e-15 if dtype.itemsize == 8 else 1e-6)
        wrong = ~(abs(found - exact) <= abs(_values(exact.astype(dtype)) - exact) + 2 * arithmetic)
        assert not wrong.any(), f"{name}_cache has {found[wrong][:4]} for {exact[wrong][:4]}, {wrong.sum()} in all"


def merged(outs, lses, layout="bshd"):
    """In float64: out, lse, and the sum for out over absolute values."""
    lses = np.stack([lse.astype(np.float64) for lse in lses])
    lse = np.logaddexp.reduce(lses)
    weights = np.exp(lses - np.where(np.isinf(lse), 0, lses.max(0)))  # lse's own rounding would show where it is large
    weights /= np.maximum(weights.sum(0), 1)
    if layout == "bshd" or outs[0].ndim <= 3:
        weights = weights.swapaxes(-1, -2)
    weights = weights.reshape(len(outs), *outs[0].shape[:-1], 1)
    terms = weights * np.where(weights > 0, np.stack([out.astype(np.float64) for out in outs]), 0)
    return terms.sum(0), lse, abs(terms).sum(0)


def assert_merged(out, lse, outs, lses, layout="bshd"):
    exact, exact_lse, absolute = merged(outs, lses, layout)
    assert (out.shape, lse.shape) == (exact.shape, exact_lse.shape)
    limits, working = ml_dtypes.finfo(out.dtype), float(np.finfo(lse.dtype).eps)
    allowed = (float(limits.eps) + 32 * working) * absolute + float(limits.smallest_subnormal) * (absolute > 0)
    wrong = ~(abs(out.astype(np.float64) - exact) <= allowed)
    assert not wrong.any(), f"out has {out[wrong][:4]} for {exact[wrong][:4]}, first at {np.argwhere(wrong)[0]}"
    np.testing.assert_allclose(lse, exact_lse, rtol=4 * working, atol=16 * working, equal_nan=False)


def _length_first(options, *arrays):
    return [x.swapaxes(1, 2) if options.get("layout") == "bhsd" and x.ndim == 4 else x for x in arrays]


def _rows(tensor, offsets):
    """Each sequence's index into the tensor."""
    if offsets is None:
        return list(range(len(tensor)))
    edges = np.clip(offsets, 0, len(tensor))
    return list(map(slice, edges[:-1], edges[1:]))


def _table(cache, options):
    """A dense cache has one page for each sequence."""
    return np.asarray(options.get("block_table", np.arange(len(cache))[:, None]), np.int64)


def _values(stored):
    return (stored.view(FP8) if stored.itemsize == 1 else stored).astype(np.float64)


def _scale(options, name):
    return np.asarray(options.get(name, 1.0), np.float64).reshape(-1, 1)


def _rotate(rows, slots, positions, options):
    rows = rows.astype(np.float64)
    if "rotary" in options:
        cos, sin = (table.astype(np.float64) for table in options["rotary"])
        turns = (cos + 1j * sin)[np.clip(slots if positions is None else positions, 0, len(cos) - 1), None]
        pair = np.arange(cos.shape[1])
        real, imaginary = (2 * pair, 2 * pair + 1) if options.get("rotary_interleaved") else (pair, pair + len(pair))
        turned = (rows[..., real] + 1j * rows[..., imaginary]) * turns
        rows[..., real], rows[..., imaginary] = turned.real, turned.imag
    return rows


def _drafted(draft_mask, sequence, count, length):
    # `count` more columns in front, for the newest keys of a sequence that has fewer keys than queries.
    mask = np.ones((count, count + length), bool)
    if draft_mask is not None:
        draft = draft_mask if draft_mask.ndim == 2 else draft_mask[sequence % len(draft_mask)]
        side = min(len(draft), count)
        mask[:side, length : length + side] = draft[:side, :side] != 0
    return mask[:, count:]


def _buffer(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
