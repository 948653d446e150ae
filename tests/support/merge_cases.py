"""Calls of `merge`. A part's `out` is NaN where its `lse` says that it is empty."""

from dataclasses import dataclass

import numpy as np

from support.storage import stored
from support.variants import dtype_named


@dataclass(frozen=True)
class MergeCase:
    dtypes: tuple  # one for each part
    batch: tuple  # empty: packed, or without `heads` 2-D
    length: int
    heads: int | None
    head_size: int
    layout: str
    storages: tuple  # each array takes one of them
    level: float  # of lse
    empty_share: float
    seed: int

    def build(self):
        """outs and lses."""
        rng, outs, lses = np.random.default_rng(self.seed), [], []
        for dtype in self.dtypes:
            lse = rng.normal(self.level, 3, (*self.batch, self.heads or 1, self.length))
            lse[rng.random(lse.shape) < self.empty_share] = -np.inf
            out = np.where(np.isinf(lse)[..., None], np.nan, rng.standard_normal((*lse.shape, self.head_size)))
            if self.heads is None:
                out = out[0]
            elif self.layout == "bshd" or not self.batch:
                out = out.swapaxes(-2, -3)
            outs.append(stored(out.astype(dtype_named(dtype)), rng.choice(self.storages)))
            lses.append(stored(lse.astype("float64" if dtype == "float64" else "float32"), rng.choice(self.storages)))
        return outs, lses
