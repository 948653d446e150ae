"""Which weights dropout keeps: the host's twin of `cuda_src/attention/dropout.cuh`.

Every weight gets a random byte from Philox-2x32 (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3"). One call serves queries i and i + 8 against keys j, j + 1, j + 8 and j + 9, because those are
the weights that one GPU thread holds.
"""

import numpy as np
from numpy.typing import NDArray

LEVELS = 256
_ROUNDS = 7
_WORD = (1 << 32) - 1
_LONG = (1 << 64) - 1


def threshold(dropout: float) -> int:
    """A weight is dropped when its byte is below this. Neither none nor all are dropped."""
    return min(max(round(dropout * LEVELS), 1), LEVELS - 1)


def keep_scale(dropout: float) -> float:
    """The factor on kept weights that leaves the mean unbiased."""
    return LEVELS / (LEVELS - threshold(dropout))


def keep_mask(
    dropout: float, seed: int, sequence: int, head: int, queries: NDArray[np.integer], keys: NDArray[np.integer]
) -> NDArray[np.bool_]:
    """Whether each of `queries` (rows) keeps each of `keys` (columns), in one head of one sequence."""
    stream = _mix(_mix(seed) + (sequence << 32 | head))
    i, j = queries.astype(np.uint64)[:, None], keys.astype(np.uint64)[None, :]
    x, y = (i // 16 * 8 + i % 8) ^ np.uint64(stream & _WORD), (j // 16 * 4 + j % 8 // 2) ^ np.uint64(stream >> 32)
    for step in range(1, _ROUNDS + 1):
        product = x * np.uint64(0xD256D193)
        key = np.uint64(step * 0x9E3779B9 & _WORD)
        x, y = (product >> 32) ^ key ^ y, product & np.uint64(_WORD)
    bits = np.where(i & 8, y, x) >> (j % 2 * 16 + (j & 8)) & (LEVELS - 1)
    return np.asarray(bits >= threshold(dropout))


def _mix(z: int) -> int:
    """One step of SplitMix64, so that neighbouring seeds and heads give unrelated streams."""
    z = (z + 0x9E3779B97F4A7C15) & _LONG
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _LONG
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _LONG
    return z ^ z >> 31
