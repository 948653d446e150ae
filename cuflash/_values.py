"""Small options on the host, and where arrays lie in memory."""

import functools
import numbers
import os
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuflash._problem import ITEM_BYTES, ArraySpec
from cuflash._settings import show, torch_is_compiling
from cuflash._validate import label

LENGTHS = ("q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "cache_lens", "start", "cu_seqlens")
POSITIONS = ("q_offset", "range_start", "range_stop")
TABLES = ("block_table", "positions")
# The options that may live on the host whatever q's device is, and their dtype there.
SMALL_OPTIONS = {
    **dict.fromkeys((*LENGTHS, *POSITIONS, *TABLES, "seed"), "int64"),
    **dict.fromkeys(("alibi_slopes", "sinks", "k_scale", "v_scale"), "float64"),
}
_ANY_ADDRESS = 1 << 60
_ENVIRONMENT: Any = os.environ
_CHECK_KEY = os.environ.encodekey("CUFLASH_CHECK")


def host_values(name: str, value: Any) -> NDArray[Any]:
    """A compact copy of a small option that came as a number, a list or a NumPy array."""
    dtype = SMALL_OPTIONS[name]
    if (type(value) is int and abs(value) < 2**63) or (type(value) is float and dtype == "float64"):
        return np.array(value, dtype)
    if name == "seed" and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = np.uint64(int(value) % 2**64)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{label(name)} must be a number, a list of numbers or an array, got {show(value)}") from error
    kind = array.dtype.kind
    if not (
        kind in "iu" or array.size == 0 or (dtype == "float64" and (kind == "f" or array.dtype.name == "bfloat16"))
    ):
        expected = "integers of at most 64 bits" if dtype == "int64" else "real numbers"
        got = f"dtype {array.dtype}" if isinstance(value, np.ndarray) else show(value)
        raise TypeError(f"{label(name)} must hold {expected}, got {got}")
    if kind == "u" and name != "seed":
        array = np.asarray(np.minimum(array, np.uint64(2**63 - 1)))
    return array.astype(dtype, order="C")


def check_unused_seed(seed: Any) -> None:
    """Without dropout the seed goes no further, so its type is checked here."""
    if type(seed) is int or torch_is_compiling():
        return
    if not (hasattr(seed, "dtype") or hasattr(seed, "__dlpack__")):
        host_values("seed", seed)
    elif hasattr(seed, "dtype") and not re.search("int|key", str(seed.dtype)):
        raise TypeError(f"seed must be an int, an integer array or a JAX key, got dtype {seed.dtype}")


def checks_device_values() -> bool:
    # Every step of generation asks, and `os.environ.get` raises and catches two exceptions when the name is unset.
    return _CHECK_KEY in _ENVIRONMENT._data and os.environ["CUFLASH_CHECK"] not in ("", "0")


def check_distinct_elements(name: str, out: ArraySpec) -> None:
    """Refuses to write to an array that may hold two elements at one address, as a broadcast view does."""
    if 0 in out.shape:
        return
    reach = 0
    for stride, size in sorted((abs(stride), size) for stride, size in zip(out.strides, out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} must not overlap itself, got shape {out.shape} with strides {out.strides}")
        reach += stride * (size - 1)


def extent(spec: ArraySpec) -> tuple[int, int]:
    """The range of bytes that an array spans, from its first element."""
    steps = [stride * (size - 1) for stride, size in zip(spec.strides, spec.shape, strict=True)]
    low, high = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + 1
    return (0, 0) if 0 in spec.shape else (low * ITEM_BYTES[spec.dtype], high * ITEM_BYTES[spec.dtype])


@functools.lru_cache(maxsize=1024)
def share_memory(first: ArraySpec, second: ArraySpec, distance: int) -> bool:
    """Exact, so that interleaved slices of one buffer pass. No memory is read: it may be a GPU's."""
    try:
        views = view_at(_ANY_ADDRESS, first), view_at(_ANY_ADDRESS + distance, second)
        return bool(np.shares_memory(*views, max_work=100_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def view_at(address: int, spec: ArraySpec, *, readonly: bool = True, owner: object = None) -> NDArray[Any]:
    """Memory as unsigned integers of `spec`'s width. The view keeps `owner` alive."""
    size = ITEM_BYTES[spec.dtype]
    if 0 in spec.shape:
        return np.empty(spec.shape, f"u{size}")
    strides = tuple(stride * size for stride in spec.strides)
    interface = {"version": 3, "data": (address, readonly), "shape": spec.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"<u{size}"}, owner=owner))
