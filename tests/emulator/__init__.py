"""Runs the kernels' own source on the host, through the normal launch layer.

`ptx/` holds a twin of each header in `cuda_src/ptx/`, `builtins.h` stands for CUDA's built-ins, and `runtime/` gives
every thread a fiber. A new primitive needs its twin, a function in `interface.h` and `runtime/` if lanes cooperate
(see `collective`), and a case in `tests/test_primitives.py`, which holds the twin to the hardware.

It is stricter than a GPU. Shared memory starts as NaN, asynchronous work happens only when it is waited for, and warps
run in a seeded random order, which `CUFLASH_EMULATOR_SEED` changes. A deadlock, a hang, a stray or misaligned access,
a divergent warp collective or a missing proxy fence raises `EmulatorError` with the lines of source that led to it.

One block runs at a time, or the two of a cluster, which then have at most 512 threads each.
"""

from .build import EmulatorError, available
from .calls import append, attention, attention_backward, decode, default_device, run
from .device import EmulatedDevice, allocate, empty, upload, withhold

__all__ = [
    "EmulatedDevice",
    "EmulatorError",
    "allocate",
    "append",
    "attention",
    "attention_backward",
    "available",
    "decode",
    "default_device",
    "empty",
    "run",
    "upload",
    "withhold",
]
