"""The fixed pool of kernel variants that tests draw from.

A kernel is compiled for each dtype, pair of head sizes and set of options, which takes seconds. So tests choose among
these few and vary everything else freely. The core pool runs everywhere, the wide one on the emulator only with
the long profile.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

FEATURES = ("causal", "window", "lengths", "packed", "key_range", "mask", "bias", "alibi", "softcap", "dropout")
OPTIONS = (*FEATURES, "deterministic", "reversed")  # reversed: scale <= 0
_CACHE_ONLY = ("paged", "draft", "sinks", "rotary", "interleaved", "positions", "fp8", "invariant")
CACHE_OPTIONS = ("causal", "window", "packed", "key_range", "alibi", "softcap", "reversed", *_CACHE_ONLY)
_KNOWN = (*OPTIONS, *_CACHE_ONLY)


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@dataclass(frozen=True)
class Variant:
    dtype: str
    head_size: int
    value_size: int
    options: frozenset
    mask_dtype: str = "bool"
    bias_dtype: str = "float32"

    def __contains__(self, option):
        assert option in _KNOWN, option
        return option in self.options

    def __str__(self):
        options = [option for option in _KNOWN if option in self]
        if len(options) >= len(OPTIONS) - 2:
            options = ["all_packed" if "packed" in self else "all_dense"]
        return "-".join([self.dtype, f"{self.head_size}x{self.value_size}", *options])

    def inputs(self, q_length, kv_length, *, batch=(1,), heads=(1, 1), seed=0):
        """Normal random q, k, v and dout. With `batch=()` they are packed."""
        rng = np.random.default_rng(seed)
        q, kv = (*batch, q_length, heads[0]), (*batch, kv_length, heads[1])
        shapes = (*q, self.head_size), (*kv, self.head_size), (*kv, self.value_size), (*q, self.value_size)
        return [rng.standard_normal(shape, np.float32).astype(dtype_named(self.dtype)) for shape in shapes]

    def neutral(self, q, k, **given):
        """The `given` options, and values that change nothing for the others that select this variant's kernels."""
        assert not {"softcap", "dropout"} & self.options - set(given), "these have no neutral value"
        values = {
            "causal": {"causal": True},
            "window": {"window": (100_000, 100_000)},
            "packed": {"cu_seqlens_q": np.array([0, len(q)]), "cu_seqlens_k": np.array([0, len(k)])},
            "key_range": {"key_range": (0, k.shape[-3])},
            "mask": {"mask": np.ones((1, 1), self.mask_dtype)},
            "bias": {"bias": np.zeros((1, 1), dtype_named(self.bias_dtype))},
            "alibi": {"alibi_slopes": np.zeros(q.shape[-2], np.float32)},
            "deterministic": {"deterministic": True},
        }
        return {name: value for option in values if option in self for name, value in values[option].items()} | given


def variant(dtype, sizes, options="", **dtypes):
    head_size, value_size = (sizes, sizes) if isinstance(sizes, int) else sizes
    assert set(options.split()) <= set(_KNOWN), options
    return Variant(dtype, head_size, value_size, frozenset(options.split()), **dtypes)


CAUSAL = variant("float16", 64, "causal")
FULL = variant("bfloat16", 128)
UNEVEN = variant("float16", (192, 128))
ODD = variant("bfloat16", 46, "causal")
SINGLE = variant("float32", (72, 40), "causal")
DOUBLE = variant("float64", 24)
PLAIN = [CAUSAL, FULL, variant("bfloat16", 256, "causal"), UNEVEN, ODD, SINGLE, DOUBLE, variant("float16", (320, 272))]

_COMMON = "causal window lengths key_range alibi softcap dropout deterministic reversed"
ALL_DENSE = variant("float16", 64, f"{_COMMON} mask bias", mask_dtype="int32", bias_dtype="float16")
ALL_PACKED = variant("bfloat16", 64, f"{_COMMON} packed")
DROPPED = variant("bfloat16", 128, "packed causal window dropout")
PACKED = variant("float16", 64, "packed lengths key_range alibi")
CAPPED = variant("float16", 128, "mask causal alibi softcap")
MASKED = variant("bfloat16", 64, "mask bias window key_range deterministic")
PADDED = variant("bfloat16", 64, "bias dropout lengths softcap", bias_dtype="bfloat16")
CORE = [*PLAIN, ALL_DENSE, ALL_PACKED, DROPPED, PACKED, CAPPED, MASKED, PADDED]
# Drawn also with several batch axes and with missing channels, each of which is a kernel of its own.
VARIED = [CAUSAL, SINGLE, ALL_DENSE, DROPPED]

WIDE = [
    variant("bfloat16", 64),
    variant("bfloat16", 128, "causal"),
    variant("float16", 256),
    variant("bfloat16", (192, 128), "causal deterministic"),
    variant("float16", (8, 1)),
    variant("float16", 72, "causal"),
    variant("bfloat16", (96, 160)),
    variant("bfloat16", 512, "causal"),
    variant("float32", 128),
    variant("float32", 256, "causal"),
    variant("bfloat16", 128, "packed causal"),
    variant("bfloat16", 128, "causal window"),
    variant("float16", 64, "lengths"),
    variant("float16", 128, "key_range"),
    variant("bfloat16", 128, "mask", mask_dtype="int64"),
    variant("float16", 64, "bias", bias_dtype="float64"),
    variant("float16", 64, "dropout"),
    variant("bfloat16", 256, f"{_COMMON} mask bias", mask_dtype="uint8"),
    variant("float32", 64, f"{_COMMON} mask bias", mask_dtype="int16"),
    variant("float32", 32, f"{_COMMON} packed"),
    variant("float64", 40, f"{_COMMON} mask bias", bias_dtype="float64"),
    variant("float64", 16, f"{_COMMON} packed"),
]
WIDE_PLAIN = [one for one in WIDE if one.options <= {"causal", "window", "lengths", "packed"}]

# For `decode` and `append`.
DENSE_CACHE = variant("bfloat16", 128, "causal")
PAGED = variant("float16", 64, "causal paged")
MIXED = variant("bfloat16", 128, "causal paged packed")
SLIDING = variant("float16", 256, "causal paged window invariant")
FP8_CACHE = variant("bfloat16", 128, "causal paged fp8")
LARGE_FP8 = variant("float16", 256, "causal paged fp8")  # a single block takes values first, and borrows outboxes
SMALL_FP8 = variant("float16", 64, "causal paged fp8")  # and here two steps land at once
NARROW_FP8 = variant("bfloat16", 80, "causal paged fp8")  # over many keys, its steps are longer
LARGE_CAPPED_FP8 = variant("bfloat16", 256, "causal paged fp8 softcap")  # on small pages, blocks may pair
LARGE_BUSY_FP8 = variant("float16", 240, "causal paged packed fp8 window key_range alibi")  # likewise
LARGE_SLOPED_FP8 = variant("bfloat16", (240, 256), "causal paged fp8 alibi sinks rotary")  # and here K is the narrower
SLOPED_FP8 = variant("bfloat16", 128, "causal paged fp8 alibi")
CAPPED_FP8 = variant("bfloat16", (192, 144), "causal paged fp8 softcap")  # whose rows end inside a slab
FP8_AFTER_LEADS = [  # on small pages, these rows land as they lie in memory
    *(variant("bfloat16", sizes, "causal paged fp8") for sizes in [112, 208, 240, (112, 176), (96, 240)]),
    variant("float16", (240, 208), "causal paged packed fp8 window softcap alibi draft"),
]
ODD_CACHE = variant("bfloat16", 46, "causal paged rotary")
_CACHE_COMMON = "window key_range alibi softcap reversed draft sinks rotary positions"
ALL_PAGED = variant("float16", 64, f"{_CACHE_COMMON} causal paged packed interleaved fp8 invariant")
ALL_SPLIT = variant("float16", 64, f"{_CACHE_COMMON} causal paged packed fp8")  # narrow heads are read together
SINGLE_CACHE = variant("float32", (72, 40), "causal paged packed draft rotary interleaved fp8")
CACHE_PLAIN = [PAGED, FP8_CACHE]
CACHE_POOL = [
    DENSE_CACHE,
    PAGED,
    MIXED,
    SLIDING,
    FP8_CACHE,
    ODD_CACHE,
    ALL_PAGED,
    SINGLE_CACHE,
    variant("bfloat16", (192, 128), _CACHE_COMMON),
    variant("float16", 512, "causal packed"),
    variant("float64", 24, f"{_CACHE_COMMON} paged"),
]
