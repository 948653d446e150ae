"""The order of a kernel's tiles. attention/schedule.cuh reads it."""

import math

from cuflash._gpu.driver import Device
from cuflash._gpu.params import Divisor, Schedule
from cuflash._gpu.strides import broadcast_strides, ceil_div, round_up
from cuflash._problem import ITEM_BYTES, Decode, Problem

# Each half of the chip keeps its own copy of what it reads, and the tiles' own rows pass through too.
L2_SHARE = 1 / 3
# Enough to sort together. With one, causal prompts without shared KV heads run up to 8% slower.
_SORTED_KV_HEADS = 4
MAX_TILES = 2**28  # so that the rows of all strips can be counted in 32 bits
MOST_DECODED = 32  # over a cache, a sequence with more queries goes to a forward kernel


def segment_count(problem: Problem) -> int:
    """Of a packed batch, the most that have tiles."""
    segments = problem.sequence_shape[0] + 2
    return min(segments, problem.q_length // (MOST_DECODED + 1)) if isinstance(problem, Decode) else segments


def tile_count(problem: Problem, length: int, tile_rows: int) -> int:
    """For one head of one sequence, or of all if they are packed. Then some of the tiles have no rows."""
    return length // tile_rows + segment_count(problem) if problem.packed else ceil_div(length, tile_rows)


def schedule(
    problem: Problem, device: Device, tile_rows: int, key_rows: bool, shares: int, tile_heads: int
) -> Schedule:
    """Tiles of queries that stream keys, or with `key_rows` the reverse.

    Each KV head has `shares` of the latter. One of the former has `tile_rows` of each of its `tile_heads`.
    """
    length, streamed = (problem.kv_length, problem.q_length) if key_rows else (problem.q_length, problem.kv_length)
    q_heads = problem.q_heads // tile_heads
    sharing = ceil_div(q_heads, max(problem.kv_heads * (shares if key_rows else 1), 1))
    result = _schedule(problem, length, tile_rows, problem.kv_heads * shares if key_rows else q_heads)
    uneven = problem.window != (None, None)

    # Tiles of equal work gain nothing from being sorted, and stay with the heads that read the same keys.
    result.group = 1 if key_rows else sharing
    if uneven or problem.packed:
        if problem.packed:  # the lengths are unknown here, and usually far from even
            sequences = 1 if isinstance(problem, Decode) else max(problem.sequence_shape[0], 1)
            streamed = min(streamed, 4 * streamed // sequences)
        row_bytes = (problem.head_size + problem.value_size) * ITEM_BYTES[problem.arrays["k"].dtype]
        if key_rows:
            row_bytes = sharing * (row_bytes + 4 * problem.head_size)
        fitting = max(1, int(device.l2_bytes * L2_SHARE) // max(streamed * row_bytes, 1))
        # A large group of short sequences crowds L2 with their queries and results. It pays only for tiles of keys,
        # where packing hides which tiles are last, or where heads may share a bias or mask.
        wants_all = key_rows or problem.packed or "bias" in problem.arrays or "mask" in problem.arrays
        result.group *= fitting if wants_all else min(fitting, _SORTED_KV_HEADS)
    result.group = result.last_group = max(1, min(result.group, result.units))
    if uneven and not problem.packed and result.tickets:
        # A long tile that starts late ends alone, so the last group has waves of them, even if it spills from L2.
        # Tiles of keys stream more bytes, and can afford only one wave.
        wanted = ceil_div((1 if key_rows else 3) * device.multiprocessors, result.tiles)
        # The few tiles of a prompt chunk are about equally long, and sorting them only parts those that read the same
        # keys. Where it may be a first prompt in a roomy array instead, eight of a KV head still run at a time.
        if not key_rows and length <= min(streamed // 4, 2048):
            is_unknown = "kv_lens" in problem.arrays or "q_offset" in problem.arrays
            wanted = min(wanted, sharing * (device.multiprocessors // 8)) if is_unknown else 0
        result.last_group = min(max(result.group, wanted if key_rows else round_up(wanted, sharing)), result.units)

    if bias := problem.arrays.get("bias"):
        *batch, head, _, _ = broadcast_strides(bias)
        result.by_head = head != 0 and not any(batch)
    # The partial tile goes where a causal pass has the least to do. Dropout needs tiles on multiples of 16.
    if uneven and not key_rows and not problem.packed and "q_lens" not in problem.arrays and length > tile_rows:
        result.first_row = round_up(length, 16) - result.tiles * tile_rows
    return _with_divisors(result)


def strip_schedule(problem: Problem) -> Schedule:
    """Strips of 16 queries, those of a sequence's heads side by side."""
    result = _schedule(problem, problem.q_length, 16, problem.q_heads)
    result.group = result.last_group = max(problem.q_heads, 1)
    return _with_divisors(result)


def _schedule(problem: Problem, length: int, tile_rows: int, heads: int) -> Schedule:
    tiles, units = tile_count(problem, length, tile_rows) if length else 0, heads * math.prod(problem.batch_shape)
    if tiles * units > MAX_TILES:
        raise ValueError(f"the call has {tiles * units} tiles, and the limit is {MAX_TILES}; split the batch")
    return Schedule(tickets=tiles * units, tiles=tiles, units=units, heads=heads)


def _with_divisors(order: Schedule) -> Schedule:
    """Each divides by a count of tickets or units. A rank has one tile of each unit of its group."""
    order.per_group, order.per_sequence = Divisor.of(order.group * order.tiles), Divisor.of(order.heads)
    order.per_first_rank = Divisor.of((order.units - order.last_group) % order.group)
    order.per_rank, order.per_last_rank = Divisor.of(order.group), Divisor.of(order.last_group)
    return order
