"""How calls are timed.

Calls queue up behind a kernel that only waits, so the host's time is hidden. Entrants take turns for several bursts,
and the median counts. A pause comes before each burst, or one entrant's power draw would slow the next.
"""

import statistics
import time
from collections.abc import Callable

import torch

# The command refuses to run without a GPU. The CPU is for the tests of these modules.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

ROUNDS = 5
BURST_MS = 12.0
PAUSE_MS = 50.0
HEATING_MS = 150.0

Call = Callable[[], object]


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def host_ms(call: Call, count: int) -> float:
    """How long the host spends in one call, without waiting for the GPU."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) * 1e3 / count


def time_ms(call: Call, count: int) -> float:
    """How long the device spends on one call of a burst."""
    if DEVICE == "cpu":
        return host_ms(call, count)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2_000_000 + 300_000 * count)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def race(calls: dict[str, Call], sustained: bool = False) -> dict[str, float]:
    """Each call's milliseconds. `sustained` fills the pauses with the same work, to reach the card's power limit."""
    estimates = {name: time_ms(call, 2) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            if sustained:
                for _ in range(round(HEATING_MS / estimates[name])):
                    call()
            else:
                time.sleep(PAUSE_MS / 1e3)
            times[name].append(time_ms(call, max(2, min(48, round(BURST_MS / estimates[name])))))
    return {name: statistics.median(bursts) for name, bursts in times.items()}


def peak_mib(call: Call) -> float | None:
    """The most GPU memory that a call holds at once, its results included."""
    if DEVICE == "cpu":
        call()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
