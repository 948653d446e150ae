"""What tiles and options take of a block's shared memory and a thread's registers, in either pass."""

from cuflash._gpu.features import Features
from cuflash._gpu.strides import round_up

SHARED_BYTES = 232448
TILE_BYTES = SHARED_BYTES - 2048  # the rest goes to barriers, the mailbox and alignment


def option_registers(features: Features) -> int:
    """About how many registers the options keep through the main loop."""
    scores = features.has_bias + features.has_alibi + features.has_softcap + features.has_dropout
    return 8 * (scores + features.has_mask + features.has_range)


def looks_up(features: Features) -> bool:
    """Whether the loading warps search memory for their tiles, which takes them more than 24 registers.

    The forward pass counts `key_range` alone as a window.
    """
    return features.has_mask or features.has_range or features.is_cached


def row_bytes(*sizes: int) -> int:
    return sum(2 * round_up(size, 64) for size in sizes)


def multiple_of_16(*limits: float) -> int:
    return max(int(min(limits)) // 16 * 16, 16)


def share_out(
    room: int, owned_bytes: int, streamed_bytes: int, rows: int, result_size: int, stages: int = 2
) -> tuple[int, int, int]:
    """The stages of the owned and of the streamed tiles, and the width of the outboxes.

    So many streamed `stages` are a must. Then come the outboxes, a second owned stage, a third streamed stage, and a
    fourth if they are small.
    """
    room -= owned_bytes + stages * streamed_bytes
    outbox = min(round_up(result_size, 64), 128, room // (rows * row_bytes(64)) * 64)
    room -= rows * row_bytes(outbox)
    owned = 2 if owned_bytes <= room else 1
    more = (room - (owned - 1) * owned_bytes) // streamed_bytes
    return owned, max(min(stages + more, 4 if streamed_bytes < 32768 else 3), stages), outbox
