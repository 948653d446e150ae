"""One validated, frozen description of a call: all that a backend needs to know but the data.

A backend gets a `Problem` and one value for each of its `arrays`, in order. Whatever the caller's
layout was, the arrays are described in these axes:

    q, k, v, out, dout, dq, dk, dv       (*batch, length, heads, channels)
    lse, dlse                            (*batch, q_heads, q_length)
    mask, bias, dbias                    (*batch, q_heads, q_length, kv_length)
    range_start, range_stop              (*batch, q_length)
    q_offset, q_lens, kv_lens            (*sequences)
    alibi_slopes                         (*sequences, q_heads)
    cu_seqlens_q, cu_seqlens_k           (sequences + 1,)
    sinks, dsinks                        (q_heads,)
    seed                                 ()

`batch` is empty for 2-D and packed input. `sequences` is `(n,)` for packed input and `batch`
otherwise. From `mask` on down, an axis of length 1 stands for every index.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

ITEM_BYTES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}


class ArraySpec(NamedTuple):
    """Where an array's elements lie, relative to its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; may be zero or negative
    dtype: str  # a key of ITEM_BYTES
    aligned: bool = True  # the first element lies on a multiple of 16 bytes
    on_host: bool = False  # a small option, given as a compact NumPy array to a GPU backend

    @classmethod
    def compact(cls, shape: tuple[int, ...], dtype: str) -> "ArraySpec":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


@dataclass(frozen=True)
class Problem:
    """A forward pass, or a backward pass if `arrays` has `dout`.

    The forward pass writes `out`, and `lse` if it is listed. The backward pass writes `dq`, `dk` and
    `dv`, `dsinks` if there are sinks, and `dbias` if it is listed. Results are written in full.
    """

    arrays: Mapping[str, ArraySpec]
    scale: float
    window: tuple[int | None, int | None] = (None, None)  # `causal` is a right side of 0
    softcap: float | None = None
    dropout: float = 0.0  # as asked for; above 0, `arrays` has `seed`
    deterministic: bool = False
    backend: str = "auto"

    @property
    def backward(self) -> bool:
        return "dout" in self.arrays

    @property
    def packed(self) -> bool:
        """Packed input always lists both `cu_seqlens_q` and `cu_seqlens_k`."""
        return "cu_seqlens_q" in self.arrays

    @property
    def dtype(self) -> str:
        return self.arrays["q"].dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.arrays["q"].shape[:-3]

    @property
    def sequence_shape(self) -> tuple[int, ...]:
        return (self.arrays["cu_seqlens_q"].shape[0] - 1,) if self.packed else self.batch_shape

    @property
    def q_length(self) -> int:
        return self.arrays["q"].shape[-3]

    @property
    def kv_length(self) -> int:
        return self.arrays["k"].shape[-3]

    @property
    def q_heads(self) -> int:
        return self.arrays["q"].shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.arrays["k"].shape[-2]

    @property
    def head_size(self) -> int:
        return self.arrays["q"].shape[-1]

    @property
    def value_size(self) -> int:
        return self.arrays["v"].shape[-1]


@dataclass(frozen=True)
class Decode(Problem):
    """A forward pass whose `k` and `v` are a cache. `batch` is one axis, or empty if q is packed.

    There is no `cu_seqlens_k` and no `q_offset`: a sequence's queries are its newest tokens. Besides:

        k, v                  (sequences, capacity, heads, channels), or paged (pages, page_size, heads, channels)
        kv_lens               (sequences,), the caller's `cache_lens`
        block_table           (sequences, max_pages)
        draft_mask            (sequences, n, n), over the newest keys; an axis of length 1 stands for every index
        cos, sin              (table_length, rotated_channels / 2)
        positions             (*batch, q_length)
        k_scale, v_scale      (kv_heads,) or (1,); both are listed if, and only if, the cache is uint8, holding e4m3
    """

    rotary_interleaved: bool = False
    num_splits: int | None = None
    batch_invariant: bool = False

    @property
    def kv_length(self) -> int:
        """The most keys that a sequence can hold."""
        table = self.arrays.get("block_table")
        return self.arrays["k"].shape[1] * (table.shape[1] if table else 1)


@dataclass(frozen=True)
class Append:
    """Writes `new_k` and `new_v`, (*batch, length, heads, channels), into the cache `k` and `v`.

    `start` is (sequences,) or (1,), and packed rows come with `cu_seqlens`. The other arrays are as in `Decode`.
    """

    arrays: Mapping[str, ArraySpec]
    rotary_interleaved: bool = False
    backend: str = "auto"


@dataclass(frozen=True)
class Merge:
    """Writes `out` and `lse` from `out0`, `lse0`, `out1`, `lse1` and so on, each in any float dtype."""

    arrays: Mapping[str, ArraySpec]
    parts: int
    backend: str = "auto"
