"""Combines the results of attention over disjoint sets of keys."""

from collections.abc import Mapping

import numpy as np

from cuflash._cpu.blocks import Array, as_channel


def merge(parts: int, arrays: Mapping[str, Array]) -> None:
    dtype = arrays["lse"].dtype
    lses = np.stack([as_channel(arrays[f"lse{part}"]).astype(dtype) for part in range(parts)])
    top = lses.max(0)
    weights = np.exp(lses - np.where(top == -np.inf, 0, top))
    total = weights.sum(0)
    out = np.zeros(arrays["out"].shape, dtype)
    for part, (lse, weight) in enumerate(zip(lses, weights / total, strict=True)):
        # An empty part is the identity, whatever its `out` holds.
        np.add(out, weight * arrays[f"out{part}"].astype(dtype), out=out, where=lse != -np.inf)
    arrays["out"][...] = out
    as_channel(arrays["lse"])[...] = top + np.log(total)
