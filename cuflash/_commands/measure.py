"""Time and peak memory for the demo, and the standard attention that it compares with. Arrays are "bhsd"."""

import functools
import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_TIMED_SECONDS = 0.2

Attention = Callable[[Any, Any, Any], Any]


class Measurement(NamedTuple):
    out: NDArray[Any]
    seconds: float
    peak_bytes: int  # beyond the inputs


def with_numpy(attend: Attention, arrays: list[NDArray[Any]]) -> Measurement:
    tracemalloc.start()
    try:
        out = attend(*arrays)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return Measurement(out, _seconds(lambda: attend(*arrays)), peak_bytes)


def with_cupy(attend: Attention, arrays: list[NDArray[Any]]) -> Measurement:
    import cupy

    inputs = [cupy.asarray(array) for array in arrays]
    pool = cupy.cuda.MemoryPool()  # A pool never shrinks by itself, so a new one's size is the peak.
    with cupy.cuda.using_allocator(pool.malloc):
        out = attend(*inputs).get()
        peak_bytes = pool.total_bytes()
        seconds = _seconds(lambda: attend(*inputs), cupy.cuda.get_current_stream().synchronize)
    pool.free_all_blocks()
    return Measurement(out, seconds, peak_bytes)


def standard_in_numpy(arrays: list[NDArray[Any]]) -> Measurement:
    # NumPy has no fast float16 product.
    return with_numpy(functools.partial(_standard, np), [array.astype(np.float32) for array in arrays])


def standard_in_cupy(arrays: list[NDArray[Any]]) -> Measurement:
    import cupy

    return with_cupy(functools.partial(_standard, cupy), arrays)


def standard_in_torch(arrays: list[NDArray[Any]]) -> Measurement:
    import torch

    q, k, v = (torch.from_numpy(array).cuda() for array in arrays)
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)

    def attend() -> Any:
        return (q * q.shape[3] ** -0.5 @ k.mT).masked_fill_(hidden, -math.inf).softmax(-1) @ v

    out = attend().cpu().numpy()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds = _seconds(attend, torch.cuda.synchronize)
    return Measurement(out, seconds, torch.cuda.max_memory_allocated() - before)


def _standard(library: Any, q: Any, k: Any, v: Any) -> Any:
    """Works in place, so that it holds one score matrix and no more."""
    positions = library.arange(q.shape[2])
    scores = q * q.shape[3] ** -0.5 @ k.swapaxes(2, 3)
    library.copyto(scores, -math.inf, where=positions > positions[:, None])
    scores -= scores.max(-1, keepdims=True)
    library.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return scores @ v


def _seconds(call: Callable[[], Any], wait: Callable[[], Any] = lambda: None) -> float:
    """One call's share of a burst. The caller has made a first call, which may compile."""

    def burst(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    once = burst(1)
    return once if once > _TIMED_SECONDS else burst(min(100, math.ceil(_TIMED_SECONDS / once)))
