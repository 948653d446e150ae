"""Calls of `decode` and `append`, in outline. Whatever a call must not look at is NaN."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from support.cache_truth import FP8
from support.cases import shaped
from support.storage import poisoned, stored
from support.variants import Variant, dtype_named

CACHE_STORAGES = ("compact", "interleaved", "side by side", "shifted", "padded", "flipped")


@dataclass(frozen=True)
class CacheCase:
    variant: Variant
    counts: tuple  # each sequence's new tokens; all alike unless the variant is packed
    lengths: tuple  # the new tokens included
    kv_heads: int = 2
    group: int = 4
    page_size: int = 16
    layout: str = "bshd"
    storage: str = "compact"  # of the caches
    token_storage: str = "compact"
    values: str = "normal"  # see `shaped`
    on_host: bool = False  # small options are lists
    table_dtype: str = "int32"
    stray_pages: bool = False  # some page numbers lie outside the pool
    num_splits: int | None = None
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def decode(self, unused=np.nan):
        """q, k_cache, v_cache, cache_lens and the options."""
        variant, rng = self.variant, np.random.default_rng(self.seed)
        options = self._shared_options(rng, "cu_seqlens_q") | self._score_options(rng)
        left = options.get("window", (None,))[0]
        firsts = [
            0 if left is None else max(n - count - left, 0) for n, count in zip(self.lengths, self.counts, strict=True)
        ]
        caches = self._caches(rng, options, firsts, self.lengths, unused)
        q = self._tokens(rng, "q", self.kv_heads * self.group, variant.head_size)
        return q, *caches, self._small(rng, self.lengths), self._placed(rng, options)

    def append(self):
        """k_cache, v_cache, k, v, start and the options."""
        variant, rng = self.variant, np.random.default_rng(self.seed)
        options = self._shared_options(rng, "cu_seqlens")
        start = np.maximum(np.subtract(self.lengths, self.counts), 0)
        caches = self._caches(rng, options, 0 * start, start, np.nan)
        k, v = (self._tokens(rng, "v", self.kv_heads, size) for size in (variant.head_size, variant.value_size))
        return *caches, k, v, self._small(rng, start), self._placed(rng, options)

    @property
    def _row_shape(self):
        """Packed tokens are followed by two rows of padding."""
        return (sum(self.counts) + 2,) if "packed" in self.variant else (len(self.counts), self.counts[0])

    @property
    def _longest(self):
        return max(*self.lengths, *self.counts)

    def _shared_options(self, rng, offsets):
        variant, options = self.variant, {"layout": self.layout}
        if "packed" in variant:
            options[offsets] = np.cumsum([0, *self.counts])
        if "paged" in variant:
            needed = -(-np.maximum(self.lengths, self.counts) // self.page_size)
            table = np.full((len(needed), needed.max() + 1), -1)
            table[np.arange(table.shape[1]) < needed[:, None]] = rng.permutation(needed.sum() + 2)[: needed.sum()]
            options["block_table"] = table
        if "rotary" in variant:
            pairs = variant.head_size // 2 if rng.random() < 0.5 else rng.integers(1, variant.head_size // 2)
            angles = rng.uniform(0, 2 * np.pi, (self._longest + 1, pairs))
            dtype = dtype_named(variant.dtype if rng.random() < 0.5 else "float32")
            options["rotary"] = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
            options["rotary_interleaved"] = "interleaved" in variant
        if "positions" in variant:
            options["positions"] = rng.integers(0, self._longest + 1, self._row_shape)
        if "fp8" in variant:
            for name in ("k_scale", "v_scale"):
                options[name] = rng.uniform(0.02, 0.2, rng.choice([1, self.kv_heads])).astype(np.float32)
        return options

    def _score_options(self, rng):
        variant, heads, sequences = self.variant, self.kv_heads * self.group, len(self.lengths)
        options = {"causal": "causal" in variant}
        if "invariant" in variant:
            options["batch_invariant"] = True
        elif self.num_splits:
            options["num_splits"] = self.num_splits
        if "window" in variant:
            options["window"] = int(rng.choice([0, 3, 70, 300])), int(rng.integers(0, 3))
        if "key_range" in variant:
            start = rng.integers(-2, self._longest // 3 + 1, self._row_shape)
            options["key_range"] = start, start + rng.integers(self._longest // 3, self._longest + 2, self._row_shape)
        if "draft" in variant:
            side = int(rng.integers(1, 9)) if "packed" in variant else self.counts[0]
            options["draft_mask"] = rng.random((rng.choice([1, sequences]), side, side)) < 0.6
        if "alibi" in variant:
            options["alibi_slopes"] = rng.uniform(0, 0.04, (sequences, heads)[rng.integers(2) :]).astype(np.float32)
        if "softcap" in variant:
            options["softcap"] = float(rng.choice([1.5, 5, 30]))
        if "sinks" in variant:
            options["sinks"] = rng.normal(1, 2, heads).astype(np.float32)
        if "reversed" in variant:
            options["scale"] = -(variant.head_size**-0.5)
        return options

    def _caches(self, rng, options, firsts, stops, unused):
        """Normal random values in the pages that hold a sequence's slots `first` to `stop`, up to `stop`."""
        variant, table = self.variant, options.get("block_table")
        shape = (len(stops), self._longest + 3) if table is None else ((table >= 0).sum() + 2, self.page_size)
        table = np.arange(len(stops))[:, None] if table is None else table
        dtype = FP8 if "fp8" in variant else dtype_named(variant.dtype)
        caches = empty_caches(shape, self.kv_heads, variant, dtype, self.layout, self.storage)
        for cache, role in zip(caches, "kv", strict=True):
            scale = np.reshape(options.get(f"{role}_scale", 1), (-1, 1))
            view = cache.swapaxes(1, 2) if self.layout == "bhsd" else cache
            view[...] = unused
            for pages, first, stop in zip(table, firsts, stops, strict=True):
                slots = np.arange(first - first % shape[1], stop)
                values = rng.standard_normal((len(slots), *view.shape[2:]), np.float32)
                values = shaped(values, self.values, role, rng, variant.dtype) / scale
                view[pages[slots // shape[1]], slots % shape[1]] = values.clip(-448, 448) if dtype == FP8 else values
        if self.stray_pages and "paged" in variant:
            strays = [-1, shape[0], np.iinfo(self.table_dtype).min, np.iinfo(self.table_dtype).max // 2 + 1]
            table[...] = np.where(rng.random(table.shape) < 0.2, rng.choice(strays, table.shape), table)
        # CuPy has no fp8.
        return [cache.view(np.uint8) for cache in caches] if dtype == FP8 else caches

    def _tokens(self, rng, role, heads, size):
        values = rng.standard_normal((*self._row_shape, heads, size), np.float32)
        values = shaped(values, self.values, role, rng, self.variant.dtype).astype(dtype_named(self.variant.dtype))
        if "packed" in self.variant:
            values[-2:] = np.nan
        return stored(
            values.swapaxes(1, 2) if self.layout == "bhsd" and values.ndim == 4 else values, self.token_storage
        )

    def _small(self, rng, values):
        values, dtype = np.asarray(values), [np.int32, np.int64][rng.integers(2)]
        if self.on_host and values.size:
            return values.tolist()
        return values.astype(dtype) if values.dtype.kind == "i" else values

    def _placed(self, rng, options):
        small = ("cu_seqlens_q", "cu_seqlens", "block_table", "positions", "k_scale", "v_scale", "sinks")
        placed = {name: self._small(rng, value) if name in small else value for name, value in options.items()}
        if isinstance(placed.get("block_table"), np.ndarray):
            placed["block_table"] = options["block_table"].astype(self.table_dtype)
        return placed


def empty_caches(slots, heads, variant, dtype, layout="bshd", storage="compact"):
    """A writeable k_cache and v_cache of NaN, whose first two axes in "bshd" are `slots`."""
    middle = (slots[1], heads) if layout == "bshd" else (heads, slots[1])
    sizes = variant.head_size, variant.value_size
    if storage == "interleaved":
        both = poisoned((slots[0], 2, *middle, max(sizes)), dtype)
        return [both[:, index, ..., :size] for index, size in enumerate(sizes)]
    if storage == "side by side":
        return np.split(poisoned((slots[0], *middle, sum(sizes)), dtype), sizes[:1], -1)
    caches = [stored(poisoned((slots[0], *middle, size), dtype), storage) for size in sizes]
    for cache in caches:
        cache.flags.writeable = True
    return caches
