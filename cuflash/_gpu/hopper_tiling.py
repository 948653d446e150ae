"""Tile sizes for the Hopper kernels. They follow from registers and shared memory, never from lengths."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.strides import round_up
from cuflash._problem import ITEM_BYTES

SHARED_BYTES = 232448
BACKWARD_ROWS = 128
_TILE_BYTES = SHARED_BYTES - 2048  # the rest goes to barriers, the mailbox and alignment


class Forward(NamedTuple):
    tile_queries: int
    tile_keys: int
    query_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int
    consumer_registers: int
    warps_per_ring: int = 1  # that load K, and V


class Backward(NamedTuple):
    """One launch; see kernels/backward_hopper.cu."""

    key_rows: bool
    sums_scoring: bool
    sums_dv: bool
    adds_dq: bool
    overlaps: bool  # the exponentials may start before the second product has ended
    reads_ahead: bool  # the columns' shifts wait in registers
    tile_columns: int
    row_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int
    consumer_registers: int


def forward(head_size: int, value_size: int, features: Features, loads_rows: bool = False) -> Forward:
    """With `loads_rows`, K and V come from a cache that the copy engine cannot serve."""
    # Narrow heads spend as long on exponentials as on products, and a third warpgroup keeps both units busy.
    three = max(head_size, value_size) <= 64 and option_registers(features) == 0 and not loads_rows
    queries = 192 if three else 128
    q_bytes, key_bytes = queries * _row_bytes(head_size), _row_bytes(head_size, value_size)
    # For each key, a thread holds half a register of scores, a quarter of weights, and the bias that it loads ahead.
    spare = 192 - value_size // 2 - option_registers(features)
    per_key = 3 / 4 + features.has_bias * ITEM_BYTES[features.bias_element] / 8
    room = _TILE_BYTES - q_bytes - queries * _row_bytes(64)
    keys = _multiple_of_16(128, spare / per_key, room / (2 * key_bytes))
    shares = _share_out(_TILE_BYTES, q_bytes, keys * key_bytes, queries, value_size)
    if loads_rows and value_size <= 128:  # A second loading warpgroup takes its registers from the others.
        third = features.is_quantized and q_bytes + 3 * keys * key_bytes <= _TILE_BYTES  # widening takes longer yet
        owned, _, outbox = _share_out(
            _TILE_BYTES - third * keys * key_bytes, q_bytes, keys * key_bytes, queries, value_size
        )
        return Forward(queries, keys, owned, 2 + third, outbox, 56, 200, warps_per_ring=2 + third)
    if loads_rows and value_size <= 192:
        return Forward(queries, keys, *shares, 56, 224)
    registers = (32, 160) if three else (24, 240) if value_size > 192 and not _looks_up(features) else (40, 232)
    return Forward(queries, keys, *shares, *registers)


def backward(head_size: int, value_size: int, features: Features, may_add_dq: bool) -> list[Backward]:
    """As few launches as the registers allow. Unless one adds dq atomically, the first owns the queries."""
    options = option_registers(features)

    def launch(key_rows: bool, sums_scoring: bool, sums_dv: bool, adds_dq: bool = False) -> Backward:
        row_bytes = BACKWARD_ROWS * _row_bytes(head_size, value_size * sums_scoring)
        column_bytes, room = _row_bytes(head_size, value_size) + 8 * key_rows, _TILE_BYTES
        # For each column, a thread holds half a register of scores, and as much of their gradients and of the bias.
        spare = (200 if options else 208) - options - (head_size * sums_scoring + value_size * sums_dv) // 2
        per_column = (1 if sums_scoring else 3 / 4) + features.has_bias / 2
        most = 128 if options <= 40 else 64  # every option at once takes more registers than their sum
        if features.has_window_left and spare < 96:  # the window's edge takes the last few
            most = 64
        columns = _multiple_of_16(most, spare / per_column, (room - row_bytes) / (2 * column_bytes))
        if adds_dq:
            columns = 128 if max(head_size, value_size) <= 64 and not options else 64
            room -= BACKWARD_ROWS * (2 * _row_bytes(columns) + 4 * dq_columns(head_size, columns))
        overlaps = sums_scoring and spare > columns and not features.has_softcap
        reads_ahead = key_rows and not adds_dq and spare >= columns * (per_column + 1 / 4)
        shares = _share_out(room, row_bytes, columns * column_bytes, BACKWARD_ROWS, max(head_size, value_size))

        # The loading warps give up all but 24 registers only where the sums leave next to none.
        is_tight = max(head_size, value_size) > 64 and spare - columns * per_column < 24
        registers = (24, 240) if is_tight and not _looks_up(features) else (40, 232)
        return Backward(key_rows, sums_scoring, sums_dv, adds_dq, overlaps, reads_ahead, columns, *shares, *registers)

    sums = (head_size + value_size) // 2 + options
    if max(head_size, value_size) <= 128 and sums <= 136 and options <= 32 and may_add_dq:
        return [launch(True, True, True, adds_dq=True)]
    dq = launch(False, True, False)
    if sums <= 160:
        return [dq, launch(True, True, True)]
    return [dq, launch(True, False, True), launch(True, True, False)]


def dq_columns(head_size: int, tile_columns: int) -> int:
    """The width of one warpgroup's share of dq."""
    if tile_columns == 128:
        return head_size
    return 64 if head_size > 64 else 32


def option_registers(features: Features) -> int:
    """About how many registers the options keep through the main loop."""
    scores = features.has_bias + features.has_alibi + features.has_softcap + features.has_dropout
    return 8 * (scores + features.has_mask + features.has_range)


def _looks_up(features: Features) -> bool:
    """Whether the loading warps search memory for their tiles, which takes them more than 24 registers."""
    return features.has_mask or features.has_range or features.is_cached


def _row_bytes(*sizes: int) -> int:
    return sum(2 * round_up(size, 64) for size in sizes)


def _multiple_of_16(*limits: float) -> int:
    return max(int(min(limits)) // 16 * 16, 16)


def _share_out(room: int, owned_bytes: int, streamed_bytes: int, rows: int, result_size: int) -> tuple[int, int, int]:
    """The stages of the owned and of the streamed tiles, and the width of the outboxes.

    Two streamed stages are a must. Then come the outboxes, a second owned stage, and a third streamed stage.
    """
    room -= owned_bytes + 2 * streamed_bytes
    outbox = min(round_up(result_size, 64), 128, room // (rows * _row_bytes(64)) * 64)
    room -= rows * _row_bytes(outbox)
    owned = 2 if owned_bytes <= room else 1
    return owned, 3 if streamed_bytes <= room - (owned - 1) * owned_bytes else 2, outbox
