"""What lengths decide for the Hopper kernels. All the choices are compiled together, so no length compiles anew."""

import math
from collections.abc import Sequence

from cuflash._gpu.builder import Builder
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.hopper_tiling import BACKWARD_ROWS, Forward
from cuflash._gpu.strides import ceil_div
from cuflash._problem import Decode, Problem

# The time for one key with so many warpgroups at work, which fill each other's waits.
_KEY_TIMES = {1: 1.5, 2: 2.0, 3: 2.92, 4: 3.2}
_SMALL_HEAD_KEY_TIMES = _KEY_TIMES | {3: 2.65}  # Shorter products leave more waits to fill.
# Where tiles read the same keys at once, L2 has bandwidth to spare, and a tall tile gains nothing by loading less.
_IN_STEP_KEY_TIMES = _KEY_TIMES | {3: 3.04}
# Over a cache, a tall tile of several heads also looks up fewer pages, and gains more if the cache is not full.
_CACHED_KEY_TIMES = _KEY_TIMES | {3: 2.85}
_CHANGED_KEY_TIMES = _KEY_TIMES | {4: 3.55}  # A softcap or ALiBi fills most waits with work of its own.
_TILE_KEYS = 128  # starting and ending a tile take about as long as these
# Fitted to tall tiles of several heads, which take less for that, but lose a part of one more wave.
_SHARED_TILE_KEYS, _SHARED_TILE_WAVES = 108, 0.25
# Two loading warpgroups stretch the time for a key by this share, and a tile waits for their first rows.
_ROW_KEY_SHARE, _ROW_TILE_KEYS = 1.03, 142
# Two blocks that share the widening win that back, but wait for each other between tiles.
_PAIR_TILE_KEYS = 167
# Longer steps in a shared ring take less for each key, but its fewer stages leave the next tile less of a lead.
_LONG_STEP_KEY_SHARE, _LONG_STEP_EXTRA_KEYS = 0.965, 52
_SAMPLED_TILES = 8  # for each head of a tile
_FEW_KEYS = 7  # for each multiprocessor: near where the two ways of the backward pass tie on an H100


def fastest(builder: Builder, tilings: Sequence[Forward]) -> Forward:
    """Tall tiles make the most of each load, and low ones waste least on edges and leave no multiprocessor idle."""
    return min(tilings, key=lambda tiling: _duration(builder, tiling)) if len(tilings) > 1 else tilings[0]


def sees_few_keys(builder: Builder) -> bool:
    """Whether two more products for each query cost less than zeroing and rounding its sums of dq."""
    problem, multiprocessors = builder.problem, builder.device.multiprocessors
    if builder.schedule(BACKWARD_ROWS).tickets < 2 * multiprocessors:
        return False  # The sums stay in L2, and two launches that barely fill the card would take turns.
    middle = _usual_lengths(problem)[0] // 2
    return len(_keys_seen(problem, middle, middle)) < _FEW_KEYS * multiprocessors


def _duration(builder: Builder, tiling: Forward) -> float:
    problem, rows, keys = builder.problem, tiling.ticket_tokens, tiling.tile_keys
    schedule, length = builder.schedule(rows, tile_heads=tiling.ticket_heads), _usual_lengths(problem)[0]
    is_shared = tiling.tile_heads > 1 and tiling.tile_queries > 128
    key_times = _key_times(builder, is_shared)
    step_keys, tile_keys = float(keys), _SHARED_TILE_KEYS if is_shared else _TILE_KEYS
    if tiling.cluster_blocks > 1:
        tile_keys = _PAIR_TILE_KEYS
    elif tiling.loaders == 2:
        step_keys, tile_keys = keys * _ROW_KEY_SHARE, _ROW_TILE_KEYS
    elif tiling.shares_ring and keys > 64:
        step_keys, tile_keys = keys * _LONG_STEP_KEY_SHARE, tile_keys + _LONG_STEP_EXTRA_KEYS

    def of_tile(first: int) -> float:
        own = range(max(first, 0), min(first + rows, length))
        seen = _keys_seen(problem, own.start, own.stop - 1)
        steps = ceil_div(seen.stop, keys) - seen.start // keys if seen else 1
        # A warpgroup with no rows rests, unless heads meet inside one.
        at_work = tiling.tile_queries // 64
        if rows % 64 == 0:
            at_work = min(ceil_div(len(own), 64) * tiling.tile_heads, at_work)
        return (steps * step_keys + tile_keys) * key_times[at_work]

    if not schedule.tickets:
        return 0
    firsts = range(schedule.first_row, length, rows)
    count = min(len(firsts), _SAMPLED_TILES * tiling.tile_heads)
    times = [of_tile(firsts[(2 * sample + 1) * len(firsts) // (2 * count)]) for sample in range(count)]
    times.sort(reverse=True)
    tiles = schedule.units * len(firsts) * (problem.q_length / length if problem.packed else 1)
    waves: float = tiles * tiling.cluster_blocks / builder.device.multiprocessors
    if problem.window == (None, None) and not problem.packed:  # Tiles of equal work end together.
        waves = math.ceil(waves)
    # Some multiprocessor gets as many tiles as there are waves, and none shorter than the first of the last wave.
    rounds = 1 if problem.packed else math.ceil(waves)
    first_of_last_wave = times[int((rounds - 1) / max(waves, 1) * count)]
    waves += is_shared * _SHARED_TILE_WAVES
    return max(waves * sum(times) / count, times[0], rounds * first_of_last_wave)


def _key_times(builder: Builder, is_shared: bool) -> dict[int, float]:
    problem, features = builder.problem, builder.features
    if problem.softcap is not None or "alibi_slopes" in problem.arrays:
        return _CHANGED_KEY_TIMES
    # Over the few steps of a window, a tall tile of fp8 gains no more at these sizes than at 128.
    if 64 < max(compiled_sizes(problem)) < 128 and not (features.is_quantized and features.has_window_left):
        return _SMALL_HEAD_KEY_TIMES
    if is_shared and isinstance(problem, Decode):
        return _CACHED_KEY_TIMES
    in_step = problem.q_heads > problem.kv_heads or (problem.window == (None, None) and not problem.packed)
    return _IN_STEP_KEY_TIMES if in_step else _KEY_TIMES


def _usual_lengths(problem: Problem) -> tuple[int, int]:
    """Of the queries and keys."""

    def usual(total: int, is_packed: bool) -> int:
        """Packed lengths are unknown here. The long ones have most of the work, so this lies above their mean."""
        return min(1 << (total // max(problem.sequence_shape[0], 1)).bit_length(), total) if is_packed else total

    return max(usual(problem.q_length, problem.packed), 1), usual(problem.kv_length, "cu_seqlens_k" in problem.arrays)


def _keys_seen(problem: Problem, first: int, last: int) -> range:
    """By these queries of a usual sequence."""
    (queries, keys), (left, right) = _usual_lengths(problem), problem.window
    start = 0 if left is None else max(first + keys - queries - left, 0)
    return range(start, keys if right is None else min(last + keys - queries + right + 1, keys))
