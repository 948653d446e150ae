"""Tile sizes for the Hopper kernels. They follow from registers and shared memory, never from lengths."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.strides import round_up

SHARED_BYTES = 232448
_BOOKKEEPING_BYTES = 3072  # barriers, the mailbox and the columns' statistics


class Forward(NamedTuple):
    tile_queries: int
    tile_keys: int
    query_stages: int
    stages: int
    loader_registers: int
    consumer_registers: int


class Backward(NamedTuple):
    """One launch; see kernels/backward_hopper.cu."""

    key_rows: bool
    sums_scoring: bool
    sums_dv: bool
    adds_dq: bool
    tile_columns: int
    row_stages: int
    stages: int
    early_dv: bool = True
    delay_dq: bool = False
    publish_first: bool = False
    gradient_stages: int = 2
    turns_at: int = 0
    looks_ahead: bool = False
    loader_registers: int = 24
    consumer_registers: int = 240


def _row_bytes(*sizes: int) -> int:
    return sum(2 * round_up(size, 64) for size in sizes)


def _busy(features: Features) -> bool:
    """Whether the options need many registers of their own."""
    return features.has_bias or features.has_mask or features.has_dropout or features.has_alibi or features.has_range


def forward(head_size: int, value_size: int, features: Features) -> Forward:
    # Narrow heads spend as long on exponentials as on products, and a third warpgroup keeps both units busy.
    three = max(head_size, value_size) <= 64 and not _busy(features)
    queries, room = 192 if three else 128, SHARED_BYTES - _BOOKKEEPING_BYTES
    q_bytes, key_bytes = queries * _row_bytes(head_size), _row_bytes(head_size, value_size)
    # A thread holds value_size / 2 registers of output, and 3 / 4 of a register for each key.
    spare = 150 if _busy(features) else 192
    keys = min(128, (spare - value_size // 2) * 4 // 3, (room - q_bytes) // (2 * key_bytes))
    keys = max(keys // 16 * 16, 32)
    query_stages = 2 if 2 * q_bytes + 2 * keys * key_bytes <= room else 1
    stages = min(3, (room - query_stages * q_bytes) // (keys * key_bytes))
    return Forward(queries, keys, query_stages, stages, *((32, 160) if three else (40, 232)))


def backward(head_size: int, value_size: int, features: Features, deterministic: bool) -> list[Backward]:
    """As few launches as the registers allow, and none that adds atomically if `deterministic`."""

    def launch(key_rows: bool, sums_scoring: bool, sums_dv: bool, adds_dq: bool = False) -> Backward:
        room = SHARED_BYTES - _BOOKKEEPING_BYTES
        row_bytes, column_bytes = (
            128 * _row_bytes(head_size, value_size * sums_scoring),
            _row_bytes(head_size, value_size),
        )
        spare = (170 if _busy(features) else 208) - (head_size * sums_scoring + value_size * sums_dv) // 2
        columns = min(128, spare if sums_scoring else 2 * spare, (room - row_bytes) // (2 * column_bytes))
        columns = max(columns // 16 * 16, 16)
        if adds_dq:
            columns = 128 if columns == 128 and head_size <= 64 else 64
            room -= 2 * 128 * _row_bytes(columns) + 128 * 4 * dq_columns(head_size, columns)
        row_stages = 2 if 2 * row_bytes + 2 * columns * column_bytes <= room else 1
        stages = min(3, (room - row_stages * row_bytes) // (columns * column_bytes))
        return Backward(key_rows, sums_scoring, sums_dv, adds_dq, columns, row_stages, stages, not sums_scoring)

    if max(head_size, value_size) <= 128 and not deterministic:
        return [launch(True, True, True, adds_dq=True)]
    dq = launch(False, True, False)
    if head_size + value_size <= 320:
        return [launch(True, True, True), dq]
    return [launch(True, False, True), launch(True, True, False), dq]


def dq_columns(head_size: int, tile_columns: int) -> int:
    """The width of one warpgroup's share of dq."""
    if tile_columns == 128:
        return head_size
    return 64 if head_size > 64 else 32
