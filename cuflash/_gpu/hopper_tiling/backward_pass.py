"""The launches of kernels/backward_hopper.cu, and their tilings."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.hopper_tiling.budget import (
    TILE_BYTES,
    looks_up,
    multiple_of_16,
    option_registers,
    row_bytes,
    share_out,
)

BACKWARD_ROWS = 128


class Backward(NamedTuple):
    """One launch; see kernels/backward_hopper.cu."""

    key_rows: bool
    sums_scoring: bool
    sums_dv: bool
    adds_dq: bool
    dq_last: bool  # dq's product waits for the registers that the others' factors leave
    overlaps: bool  # the exponentials may start before the second product has ended
    weighs_first: bool  # and they all come before the wait for it
    reads_ahead: bool  # the columns' shifts wait in registers
    tile_columns: int
    row_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int
    consumer_registers: int


def backward(head_size: int, value_size: int, features: Features, may_add_dq: bool) -> list[Backward]:
    """As few launches as the registers allow. Unless one adds dq atomically, the first owns the queries."""
    options = option_registers(features)

    def launch(key_rows: bool, sums_scoring: bool, sums_dv: bool, adds_dq: bool = False) -> Backward:
        owned_bytes = BACKWARD_ROWS * row_bytes(head_size, value_size * sums_scoring)
        column_bytes, room = row_bytes(head_size, value_size) + 8 * key_rows, TILE_BYTES
        # For each column, a thread holds half a register of scores, and as much of their gradients and of the bias.
        spare = (200 if options else 208) - options - (head_size * sums_scoring + value_size * sums_dv) // 2
        per_column = (1 if sums_scoring else 3 / 4) + features.has_bias / 2
        most = 128 if options <= 40 else 64  # every option at once takes more registers than their sum
        if features.has_window_left and spare < 96:  # the window's edge takes the last few
            most = 64
        columns = multiple_of_16(most, spare / per_column, (room - owned_bytes) / (2 * column_bytes))
        if adds_dq:
            columns = 128 if max(head_size, value_size) <= 64 and not options else 64
            room -= 2 * BACKWARD_ROWS * row_bytes(columns) + 4 * columns * head_size
        overlaps = sums_scoring and spare > columns and not features.has_softcap
        weighs_first = overlaps and not options and min(head_size, value_size) > 128  # smaller heads gain nothing
        reads_ahead = key_rows and not adds_dq and spare >= columns * (per_column + 1 / 4)
        shares = share_out(room, owned_bytes, columns * column_bytes, BACKWARD_ROWS, max(head_size, value_size))

        # The loading warps give up all but 24 registers only where the sums leave next to none.
        is_tight = (adds_dq or max(head_size, value_size) > 64) and spare - columns * per_column < 24
        registers = (24, 240) if is_tight and not looks_up(features) else (40, 232)
        # A window's edge takes a few more too. Otherwise the warpgroup that multiplies dq gets all that is left.
        dq_last = adds_dq and is_tight and (options > 0 or (features.has_window_left and columns == 64))
        if adds_dq and is_tight and not options:
            registers = (32, 232) if dq_last else (24, 224 if columns == 64 else 232)
        flags = key_rows, sums_scoring, sums_dv, adds_dq, dq_last, overlaps, weighs_first, reads_ahead
        return Backward(*flags, columns, *shares, *registers)

    sums = (head_size + value_size) // 2 + options
    if max(head_size, value_size) <= 128 and sums <= 136 and options <= 32 and may_add_dq:
        return [launch(True, True, True, adds_dq=True)]
    dq = launch(False, True, False)
    if sums <= 160:
        return [dq, launch(True, True, True)]
    return [dq, launch(True, False, True), launch(True, True, False)]
