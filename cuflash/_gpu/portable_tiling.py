"""Tile sizes for the portable kernels. They follow from registers and shared memory, never from lengths."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from cuflash._gpu.driver import Device
from cuflash._gpu.features import Features
from cuflash._gpu.strides import ceil_div, round_up
from cuflash._problem import ITEM_BYTES

_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block on it
_WARPS = 8  # on a multiprocessor, if each thread is to have 255 registers


class Forward(NamedTuple):
    """See kernels/forward_portable.cu."""

    tile_queries: int
    tile_keys: int
    strips: int
    stages: int
    value_columns: int
    holds_queries: bool = False
    resident_blocks: int = 1

    @property
    def warps(self) -> int:
        return self.tile_queries // (16 * self.strips)

    def shared_bytes(self, dtype: str, head_size: int) -> int:
        key_bytes = _row_bytes(dtype, head_size, self.value_columns)
        return self.tile_queries * _row_bytes(dtype, head_size) + self.stages * self.tile_keys * key_bytes


class Backward(NamedTuple):
    """One launch; see kernels/backward_portable.cu."""

    key_rows: bool
    adds_dq: bool
    tile_rows: int
    tile_columns: int
    strips: int
    team_warps: int
    stages: int
    dq_strips: int = 1
    resident_blocks: int = 1

    @property
    def warps(self) -> int:
        return self.tile_rows // (16 * self.strips) * self.team_warps

    @property
    def dq_team_warps(self) -> int:
        return self.warps * 16 * self.dq_strips // self.tile_columns if self.adds_dq else 1

    def shared_bytes(self, dtype: str, head_size: int, value_size: int) -> int:
        in_teams = self.team_warps > 1
        rows = self.tile_rows * _row_bytes(dtype, round_up(head_size, 16 * self.dq_team_warps), value_size)
        column = _row_bytes(dtype, *(round_up(size, 16 * self.team_warps) for size in (head_size, value_size)))
        exchanges = (in_teams and self.key_rows) + (in_teams or self.adds_dq)
        exchanged = exchanges * self.tile_rows * self.tile_columns * ITEM_BYTES[dtype]
        return round_up(
            rows + self.stages * (self.tile_columns * column + 128 * self.warps) + exchanged + 64 * self.warps, 1024
        )


def on_tensor_cores(dtype: str, device: Device) -> bool:
    return dtype == "float16" or (dtype != "float64" and device.architecture >= 80)


def forward(dtype: str, head_size: int, value_size: int, features: Features, device: Device) -> Forward | None:
    """The tiling that moves the least through shared memory, if any fits."""
    if not on_tensor_cores(dtype, device):
        return None
    narrow = ITEM_BYTES[dtype] == 2
    value_columns = _share(value_size, ceil_div(value_size, 256 if narrow else 192))
    # Splitting float32 takes the registers that a second strip, held queries or many keys would need.
    shapes = product((2, 1), (False, True)) if narrow else [(1, False)]
    key_counts = (128, 96, 64, 48, 32, 16) if narrow else (64, 32, 16)
    costs = {}
    for (strips, holds), warps, keys, stages in product(shapes, (4, 8, 2), key_counts, (2, 1)):
        tiling = Forward(16 * strips * warps, keys, strips, stages, value_columns, holds)
        blocks = resident_blocks(tiling.shared_bytes(dtype, head_size), warps, device)
        registers = strips * (value_columns + keys + holds * head_size // 2) // 2
        registers += _copy_registers(keys * _row_bytes(dtype, head_size), warps, device)
        registers += 4 * (stages == 2 and head_size > 128)  # the addresses of K's and V's copies at once
        if blocks and registers <= _spare_registers(dtype, features, strips, keys, device):
            # For each product: K and V read by a warp and written by the block, Q, and the fixed cost of a step.
            traffic = 1 / strips + 16 / tiling.tile_queries + (not holds) * 8 / keys + 8 / (strips * keys)
            traffic += features.is_cached * 16 / (strips * keys)  # finding the pages
            unevenness = 1.05 if keys % 3 == 0 else 1  # such tiles overhang the diagonal and the usual lengths
            costs[tiling] = _cost(traffic * unevenness, warps, blocks, stages)
    return min(costs, key=costs.__getitem__, default=None)


def backward(
    dtype: str, head_size: int, value_size: int, features: Features, deterministic: bool, device: Device
) -> list[Backward] | None:
    """One launch if it may add atomically and fits, and otherwise two."""

    def best(key_rows: bool, adds_dq: bool) -> Backward | None:
        costs = {
            tiling: cost
            for tiling in _backward_tilings(key_rows, adds_dq)
            if (cost := _backward_cost(tiling, dtype, head_size, value_size, features, device))
        }
        return min(costs, key=costs.__getitem__, default=None)

    if not on_tensor_cores(dtype, device):
        return None
    if not deterministic and (fused := best(key_rows=True, adds_dq=True)):
        return [fused]
    keys, queries = best(key_rows=True, adds_dq=False), best(key_rows=False, adds_dq=False)
    return [keys, queries] if keys and queries else None


def _backward_tilings(key_rows: bool, adds_dq: bool) -> Iterator[Backward]:
    for strips, warps, team, columns, stages, dq_strips in product(
        (2, 1), (8, 4, 2), (1, 2, 4), (128, 64, 32, 16), (2, 1), (1, 2) if adds_dq else (1,)
    ):
        if 16 * max(team, dq_strips) <= columns <= 16 * warps:
            yield Backward(key_rows, adds_dq, 16 * strips * warps // team, columns, strips, team, stages, dq_strips)


def _backward_cost(
    tiling: Backward, dtype: str, head_size: int, value_size: int, features: Features, device: Device
) -> float | None:
    """None if the tiling does not fit."""
    strips, team, width = tiling.strips, tiling.team_warps, tiling.tile_columns // tiling.team_warps
    shares = [_share(size, team) for size in (head_size, value_size)[: 1 + tiling.key_rows]]
    dq_share = _share(head_size, tiling.dq_team_warps)

    for_sums, for_dq = strips * sum(shares) // 2, tiling.adds_dq * tiling.dq_strips * dq_share // 2
    for_copies = _copy_registers(tiling.tile_columns * _row_bytes(dtype, head_size, value_size), tiling.warps, device)
    spare = _spare_registers(dtype, features, strips, width, device) - for_copies
    blocks = resident_blocks(tiling.shared_bytes(dtype, head_size, value_size), tiling.warps, device)
    if not blocks or for_sums > 128 or for_dq > 64 or for_sums + max(strips * width, for_dq) > spare:
        return None

    # The channels of operands that are read or written for every 16 x 16 scores.
    traffic = (head_size + value_size) * (1 / strips + 16 / width + 16 / tiling.tile_rows)
    traffic += sum(team * share / strips + 16 * (team + 1) * (team > 1) for share in shares)
    if tiling.adds_dq:
        atomics = 128 if device.architecture >= 90 else 384  # four floats at a time, or one
        traffic += tiling.dq_team_warps * (dq_share / tiling.dq_strips + 16) + atomics * head_size / tiling.tile_rows
    return _cost(traffic + 8192 / (strips * width), tiling.warps, blocks, tiling.stages)


def _share(channels: int, parts: int) -> int:
    return round_up(ceil_div(channels, parts), 16)


def _row_bytes(dtype: str, *sizes: int) -> int:
    return sum(round_up(size * ITEM_BYTES[dtype], 128) for size in sizes)


def resident_blocks(shared_bytes: int, warps: int, device: Device) -> int:
    """On one multiprocessor; 0 if a block does not fit."""
    return min((device.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES), _WARPS // warps)


def _copy_registers(copied_bytes: int, warps: int, device: Device) -> int:
    """Turing's copies pass through the registers."""
    return max(copied_bytes // (80 * warps), 16) if device.architecture < 80 else 0


def _spare_registers(dtype: str, features: Features, strips: int, columns: int, device: Device) -> int:
    """What addresses, operands and the options leave for sums and scores."""
    for_rows = features.has_window_left + 2 * features.has_alibi + 3 * features.has_range + 4 * features.has_dropout
    for_rows += 4 * (features.has_bias + features.has_mask)
    reads = features.has_bias + features.has_mask + features.has_range + features.has_dropout
    for_split = 48 + strips * columns // 2 if dtype == "float32" else 0
    # The largest tiles leave no margin. Only Hopper's tensor cores outrun its shared memory enough to need them.
    most = 192 if device.architecture == 90 else 176
    return most - 24 * features.is_cached - for_split - strips * for_rows - min(reads, 2) * columns // 4


def _cost(traffic: float, warps: int, blocks: int, stages: int) -> float:
    """Too few warps leave the units idle, and so do barriers, unless another block fills in."""
    idle: float = (_WARPS / (warps * blocks)) ** 0.6
    return traffic * idle * (1.15 if blocks == 1 else 1) * (1.05 if stages == 1 else 1)
