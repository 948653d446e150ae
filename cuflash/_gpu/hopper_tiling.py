"""Tile sizes for the Hopper kernels. They follow from registers and shared memory, never from lengths."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.strides import round_up
from cuflash._problem import ITEM_BYTES

SHARED_BYTES = 232448
_TILE_BYTES = SHARED_BYTES - 3072  # the rest holds barriers, the mailbox and the columns' statistics


class Forward(NamedTuple):
    tile_queries: int
    tile_keys: int
    query_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int = 40
    consumer_registers: int = 232


class Backward(NamedTuple):
    """One launch; see kernels/backward_hopper.cu."""

    key_rows: bool
    sums_scoring: bool
    sums_dv: bool
    adds_dq: bool
    tile_columns: int
    row_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int = 40
    consumer_registers: int = 232
    early_shifts: int = 0
    seeds_delta: bool = False
    early_dv: bool = False
    splits: bool = False
    may_overlap: bool = True


def forward(head_size: int, value_size: int, features: Features) -> Forward:
    # Narrow heads spend as long on exponentials as on products, and a third warpgroup keeps both units busy.
    three = max(head_size, value_size) <= 64 and _costly_options(features) == 0
    queries = 192 if three else 128
    q_bytes, key_bytes = queries * _row_bytes(head_size), _row_bytes(head_size, value_size)
    # For each key, a thread holds half a register of scores, a quarter of weights, and the bias that it loads ahead.
    spare = 192 - value_size // 2 - 8 * _costly_options(features)
    per_key = 3 / 4 + features.has_bias * ITEM_BYTES[features.bias_element] / 8
    keys = _multiple_of_16(128, spare / per_key, (_TILE_BYTES - q_bytes) / (2 * key_bytes))
    shares = _share_out(_TILE_BYTES, q_bytes, keys * key_bytes, queries, value_size)
    return Forward(queries, keys, *shares, *((32, 160) if three else ()))


def backward(head_size: int, value_size: int, features: Features, deterministic: bool, packed: bool) -> list[Backward]:
    """As few launches as the registers allow, and none that adds atomically if `deterministic`."""
    costly = _costly_options(features) + features.has_softcap
    plain = not (costly or packed or features.has_window_left)

    def launch(key_rows: bool, sums_scoring: bool, sums_dv: bool, adds_dq: bool = False) -> Backward:
        row_bytes = 128 * _row_bytes(head_size, value_size * sums_scoring)
        column_bytes, room = _row_bytes(head_size, value_size), _TILE_BYTES
        # With nothing to look up, the loading warps can give 16 of their registers away.
        roomy = plain and not adds_dq
        # For each column, a thread holds half a register of scores, and as much of their gradients.
        spare = (208 if roomy else 200) - 8 * costly - (head_size * sums_scoring + value_size * sums_dv) // 2
        per_column = 1 if sums_scoring else 3 / 4
        columns = _multiple_of_16(128, (spare - 8 * bool(costly)) / per_column, (room - row_bytes) / (2 * column_bytes))
        if adds_dq:
            columns = 128 if columns == 128 and head_size <= 64 else 64
            room -= 2 * 128 * _row_bytes(columns) + 128 * 4 * dq_columns(head_size, columns)
        shares = _share_out(room, row_bytes, columns * column_bytes, 128, max(head_size, value_size))
        return Backward(key_rows, sums_scoring, sums_dv, adds_dq, columns, *shares, *((24, 240) if roomy else ()))

    sums = (head_size + value_size) // 2 + 8 * costly
    if max(head_size, value_size) <= 128 and sums <= 136 and not deterministic:
        return [launch(True, True, True, adds_dq=True)]
    dq = launch(False, True, False)
    if sums <= 160:
        return [launch(True, True, True), dq]
    return [launch(True, False, True), launch(True, True, False), dq]


def dq_columns(head_size: int, tile_columns: int) -> int:
    """The width of one warpgroup's share of dq."""
    if tile_columns == 128:
        return head_size
    return 64 if head_size > 64 else 32


def _costly_options(features: Features) -> int:
    """How many options keep registers of their own through the main loop, about eight each."""
    return sum((features.has_bias, features.has_mask, features.has_dropout, features.has_alibi, features.has_range))


def _row_bytes(*sizes: int) -> int:
    return sum(2 * round_up(size, 64) for size in sizes)


def _multiple_of_16(*limits: float) -> int:
    return max(int(min(limits)) // 16 * 16, 16)


def _share_out(room: int, owned_bytes: int, streamed_bytes: int, rows: int, result_size: int) -> tuple[int, int, int]:
    """The stages of the owned and of the streamed tiles, and the width of the outboxes.

    Two streamed stages are a must. Then come a second owned stage, the outboxes, and a third streamed stage.
    """
    room -= owned_bytes + 2 * streamed_bytes
    owned = 2 if owned_bytes <= room else 1
    room -= (owned - 1) * owned_bytes
    outbox = min(round_up(result_size, 64), 128, room // (rows * 128) * 64)
    return owned, 3 if streamed_bytes <= room - rows * 2 * outbox else 2, outbox
