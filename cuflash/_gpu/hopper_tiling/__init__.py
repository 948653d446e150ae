"""Tile sizes for the Hopper kernels. They follow from registers and shared memory, and hopper_choice.py picks one."""

from cuflash._gpu.hopper_tiling.backward_pass import BACKWARD_ROWS, Backward, backward
from cuflash._gpu.hopper_tiling.budget import SHARED_BYTES, option_registers
from cuflash._gpu.hopper_tiling.forward_pass import Forward, forward, loads_rows

__all__ = [
    "BACKWARD_ROWS",
    "SHARED_BYTES",
    "Backward",
    "Forward",
    "backward",
    "forward",
    "loads_rows",
    "option_registers",
]
