"""A `Case` is the outline of a call of `attention`; its seed fills in the arrays and the options' values."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from cuflash import reference
from support.storage import STORAGES, stored
from support.variants import Variant, dtype_named


@dataclass(frozen=True)
class Case:
    variant: Variant
    q_length: int  # packed: on average
    kv_length: int
    batch: tuple = (2,)  # packed: its product counts the sequences. Empty: 2-D arrays
    kv_heads: int = 1
    group: int = 2
    missing_channels: int = 0  # fewer than 16 leave the kernel the same
    layout: str = "bshd"
    storages: tuple = ("compact",) * 4  # of q, k, v and dout; "repeated" has a stride of 0
    values: str = "normal"  # see `shaped`
    scale: float | None = None  # in units of the default; negated if the variant is reversed
    sparse: bool = False  # the options may hide nearly everything
    q_offset: bool = False
    sinks: bool = False
    dlse: bool | str = False  # "alone": and dout is 0
    placement: str = "device"  # of small options; "host": Python numbers and lists; "wild": see `_made_wild`
    seed: int = 0

    @property
    def normal(self):
        return self.values == "normal" and "repeated" not in self.storages

    def build(self):
        """q, k, v, dout, dlse and the options. Padding holds NaN."""
        rng, variant = np.random.default_rng(self.seed), self.variant
        packed, heads = "packed" in variant, self.kv_heads * self.group
        sequences = (math.prod(self.batch),) if packed else self.batch
        batch, factor = ((), sequences[0]) if packed else (self.batch, 1)
        q_length, kv_length = factor * self.q_length, factor * self.kv_length

        options = _score_options(self, rng, sequences)
        options |= _generous_visibility_options(self, rng, sequences, (*batch, heads, q_length, kv_length))
        real_q = _real_rows(batch, q_length, options.get("cu_seqlens_q"), options.get("q_lens"))
        real_k = _real_rows(batch, kv_length, options.get("cu_seqlens_k"), options.get("kv_lens"))

        arrays = []
        sizes = (variant.head_size, variant.head_size, variant.value_size, variant.value_size)
        reals = (real_q, real_k, real_k, real_q)
        for role, real, size, storage in zip(("q", "k", "v", "dout"), reals, sizes, self.storages, strict=True):
            size -= self.missing_channels * (size % 16 == 0)
            x = rng.standard_normal((*real.shape, heads if real is real_q else self.kv_heads, size))
            x = shaped(x, self.values, role, rng, variant.dtype) * (role != "dout" or self.dlse != "alone")
            x[~real] = np.nan
            storage = "compact" if storage == "repeated" and not real.all() else storage
            x = x if packed else x[:, 0] if not batch else x.swapaxes(-2, -3) if self.layout == "bhsd" else x
            arrays.append(stored(x.astype(dtype_named(variant.dtype)), storage, shift=int(rng.integers(1, 4))))

        dlse = np.where(real_q[..., None, :], rng.standard_normal((*batch, heads, q_length)), np.nan)
        dlse = stored(dlse.astype(np.float64 if variant.dtype == "float64" else np.float32), rng.choice(STORAGES))
        if self.placement == "wild":
            options = _made_wild(options, rng, q_length, kv_length)
        if self.placement == "host" and 0 not in self.batch:  # an empty list has no shape
            small = ("q_offset", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "seed")
            options |= {name: options[name].tolist() for name in small if name in options}
        if self.values == "huge":  # beyond the |lse| up to which gradients are accurate
            return *arrays[:3], None, None, options | {"layout": self.layout}
        return *arrays, dlse if self.dlse else None, options | {"layout": self.layout}


def shaped(values, kind, role, rng, dtype):
    """Normal random `values`, (..., length, heads, channels), as the q, k or v (or dout) of this kind of input."""
    length, _, size = values.shape[-3:]
    if kind == "large":
        return 4 * values
    if kind == "offset":
        return values + 2 * rng.standard_normal(size)
    if kind == "outliers":
        return values * np.where(rng.random(size) < 0.05, 8, 1)
    if kind == "normal" or role not in "qk":
        return values
    if kind == "huge":
        return np.full_like(values, 2080 if dtype == "float16" else 133120)
    if kind == "negative":  # so that a zero-filled key would outweigh all the real ones
        return values / 8 + (1 if role == "q" else -1) * ((15 if dtype == "float16" else 120) / size**0.5) ** 0.5
    # The running maximum rises along the keys for some queries, and never for others.
    ramp = rng.uniform(-1, 1, length) if role == "q" else np.linspace(-1, 1, length)
    values[..., 0] = (40 * size**0.5) ** 0.5 * ramp[:, None]
    return values


def _made_wild(options, rng, q_length, kv_length):
    """Lengths and offsets at an end of their range go far beyond it. On a device they are clamped back."""
    q_edges, k_edges = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    limits = {"cu_seqlens_q": q_length, "cu_seqlens_k": kv_length}
    limits["q_lens"] = q_length if q_edges is None else np.diff(q_edges)
    limits["kv_lens"] = kv_length if k_edges is None else np.diff(k_edges)
    wild = {}
    for name in sorted(limits.keys() & options.keys()):
        values = options[name]
        far = np.iinfo(values.dtype).max >> int(rng.choice([0, 1, 8]))
        wild[name] = np.where(values == limits[name], far, np.where(values == 0, -far, values)).astype(values.dtype)
    return options | wild


def _score_options(case, rng, sequences):
    variant, heads, options = case.variant, case.kv_heads * case.group, {}
    floats = [np.float32, np.float32, np.float64, dtype_named(variant.dtype)]
    if case.scale is not None or "reversed" in variant:
        sign = -1 if "reversed" in variant else 1
        options["scale"] = sign * (1 if case.scale is None else case.scale) / math.sqrt(variant.head_size)
    if "softcap" in variant:
        options["softcap"] = float(rng.choice([1.5, 5, 30, 50]))
    if "alibi" in variant:
        shape = (heads,) if rng.random() < 0.5 else (*sequences, heads)
        options["alibi_slopes"] = rng.uniform(0, 0.04, shape).astype(floats[rng.integers(4)])
    if case.sinks:
        options["sinks"] = rng.normal(1, 2, heads).astype(floats[rng.integers(4)])
    if "dropout" in variant:
        options["dropout"] = float(rng.choice([0.1, 0.1, 0.5, 0.9, 1e-3]))
        dtype = [np.int32, np.int64][rng.integers(2)]
        options["seed"] = rng.integers(0, np.iinfo(dtype).max, (), dtype)
    if "deterministic" in variant:
        options["deterministic"] = True
    return options


def _generous_visibility_options(case, rng, sequences, scores_shape):
    """Many restrictions at once tend to hide everything, which tests little. So most cases get the best of a few."""
    *outer, q_length, kv_length = scores_shape
    q, k = np.empty((*outer, q_length, 1)), np.empty((*outer, kv_length, 1))
    enough = 0 if case.sparse else math.prod(scores_shape) / 6 / (sequences[0] if "packed" in case.variant else 1)
    best, most = None, -1
    for _ in range(8):
        options = _visibility_options(case, rng, sequences, scores_shape)
        visible = np.count_nonzero(reference._terms(q, k, **options).visible)
        if visible > most:
            best, most = options, visible
        if most >= enough:
            break
    return best


def _visibility_options(case, rng, sequences, scores_shape):
    variant, options = case.variant, {}
    *batch, _, q_length, kv_length = scores_shape
    q_sizes, k_sizes, integer = q_length, kv_length, [np.int32, np.int64][rng.integers(2)]

    def between(low, high, shape):
        return np.asarray(rng.integers(low, np.add(high, 1), shape), integer)

    def squeezed(shape):
        return tuple(1 if rng.random() < 0.25 else size for size in shape)

    def dense_shape():
        return squeezed(scores_shape[-2:] if not batch or rng.random() < 0.3 else scores_shape)

    if "causal" in variant:
        options["causal"] = True
    if "window" in variant:
        options["window"] = tuple(int(rng.integers(rng.choice([4, 100, 300, 500, 900]))) for _ in range(2))
    if "packed" in variant:
        q_edges = _edges(rng, sequences[0], q_length).astype(integer)
        same = q_length == kv_length and rng.random() < 0.7
        k_edges = q_edges if same else _edges(rng, sequences[0], kv_length).astype(integer)
        options |= {"cu_seqlens_q": q_edges, "cu_seqlens_k": k_edges}
        q_sizes, k_sizes = np.diff(q_edges), np.diff(k_edges)
    if "lengths" in variant:
        for name, sizes in [("kv_lens", k_sizes), ("q_lens", q_sizes)][: rng.choice([1, 2, 2])]:
            options[name] = between(np.where(rng.random(sequences) < 0.25, 0, sizes * 2 // 3), sizes, sequences)
    if case.q_offset or ("lengths" in variant and (q_length != kv_length or "packed" in variant)):
        options["q_offset"] = between(
            -case.q_length // 4, case.kv_length * 2 // 3, sequences if rng.random() < 0.6 else ()
        )
    if "key_range" in variant:
        options["key_range"] = _key_range(rng, squeezed((*batch, q_length)) if batch else (q_length,), case, integer)
    if "mask" in variant:
        options["mask"] = stored(_pattern(rng, dense_shape()).astype(variant.mask_dtype), rng.choice(STORAGES))
    if "bias" in variant:
        bias = rng.standard_normal(dense_shape())
        lowest = float(ml_dtypes.finfo(variant.bias_dtype).min)
        bias[~_pattern(rng, bias.shape)] = rng.choice([-np.inf, lowest, max(lowest, -1e9)])
        options["bias"] = stored(bias.astype(dtype_named(variant.bias_dtype)), rng.choice(STORAGES))
    return options


def _edges(rng, count, total):
    """Packed offsets, which may leave a sequence empty and rows over."""
    end = total if rng.random() < 0.6 else int(rng.integers(total * 3 // 4, total + 1))
    edges = np.array([0, *np.sort(rng.integers(0, end + 1, count - 1)), end])
    if count > 2 and rng.random() < 0.4:
        edges[1] = edges[2]
    return edges


def _key_range(rng, shape, case, integer):
    length, kind = case.kv_length, rng.choice(["documents", "scattered", "one side"])
    if kind == "documents":
        size = rng.integers(length // 4, length + 1) + 1
        start = np.broadcast_to(np.arange(shape[-1]) % max(length, 1) // size * size, shape).astype(integer)
        return start, start + integer(size)
    stop = rng.integers(length // 3, length + 20, shape).astype(integer)
    return rng.integers(-20, length // 2 + 1, shape).astype(integer) if kind == "scattered" else length // 5, stop


def _pattern(rng, shape):
    """Mostly true, in blocks that make tiles empty, full and partial."""
    size = rng.choice([50, 128, 256])
    density = rng.choice([0, 0.5, 0.95, 1, 1, 1], (*shape[:-2], shape[-2] // size + 1, shape[-1] // size + 1))
    density[..., 0, 0] = rng.choice([0.7, 1])
    return rng.random(shape) < density.repeat(size, -2).repeat(size, -1)[..., : shape[-2], : shape[-1]]


def _real_rows(batch, length, edges, lengths):
    rows = np.arange(length)
    if edges is None:
        return np.broadcast_to(rows < (length if lengths is None else lengths[..., None]), (*batch, length))
    ends = edges[1:] if lengths is None else edges[:-1] + lengths
    return ((edges[:-1, None] <= rows) & (rows < ends[:, None])).any(0)
