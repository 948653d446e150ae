"""Tile sizes for the portable kernels. They follow from registers and shared memory, never from lengths."""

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
        return round_up(rows + self.stages * (self.tile_columns * column + 128 * self.warps) + exchanged + 8, 1024)


def on_tensor_cores(dtype: str, device: Device) -> bool:
    return dtype == "float16" or (dtype != "float64" and device.architecture >= 80)


def forward(dtype: str, head_size: int, value_size: int, features: Features, device: Device) -> Forward | None:
    """The tiling that moves the least through shared memory, if any fits."""
    if not on_tensor_cores(dtype, device):
        return None
    value_columns = _share(value_size, ceil_div(value_size, 256 if ITEM_BYTES[dtype] == 2 else 192))
    costs = {}
    for strips, warps, keys, stages, holds in product((2, 1), (4, 8, 2), (128, 96, 64, 48, 32, 16), (2, 1), (0, 1)):
        tiling = Forward(16 * strips * warps, keys, strips, stages, value_columns, bool(holds))
        blocks = _resident_blocks(tiling.shared_bytes(dtype, head_size), warps, device)
        # Held float32 queries take two registers each, once they are split.
        registers = strips * (value_columns + keys + holds * head_size * (2 if dtype == "float32" else 0.5)) / 2
        if blocks and registers <= _spare_registers(dtype, features, strips, keys, device):
            # For each product: K and V read by a warp and written by the block, Q, and the fixed cost of a step.
            traffic = 1 / strips + 16 / tiling.tile_queries + (not holds) * 8 / keys + 8 / (strips * keys)
            costs[tiling] = _cost(traffic * (1.05 if keys % 3 == 0 else 1), warps, blocks, stages)
    return min(costs, key=costs.__getitem__, default=None)


def backward(
    dtype: str, head_size: int, value_size: int, features: Features, deterministic: bool, device: Device
) -> list[Backward] | None:
    """One launch if it may add atomically and fits, and otherwise two."""

    def launch(key_rows: bool, adds_dq: bool) -> Backward | None:
        costs = {}
        for strips, warps, team, columns, stages, dq_strips in product(
            (2, 1), (8, 4, 2), (1, 2, 4), (128, 64, 32, 16), (2, 1), (1, 2) if adds_dq else (1,)
        ):
            rows, width = 16 * strips * warps // team, columns // team
            if team > warps or width < 16 or columns > 16 * warps or columns < 16 * dq_strips:
                continue
            tiling = Backward(key_rows, adds_dq, rows, columns, strips, team, stages, dq_strips)
            blocks = _resident_blocks(tiling.shared_bytes(dtype, head_size, value_size), warps, device)
            summed = [_share(size, team) for size in (head_size, value_size)[: 1 + key_rows]]
            dq_share = _share(head_size, tiling.dq_team_warps)
            dq_registers = adds_dq * dq_strips * dq_share // 2
            registers = strips * sum(summed) // 2 + max(strips * width, dq_registers)
            if not blocks or dq_registers > 64 or registers > _spare_registers(dtype, features, strips, width, device):
                continue
            # Channels of operands that are read or written for each score, in units of 16 x 16.
            traffic = (head_size + value_size) * (1 / strips + 16 / width + 16 / rows)
            traffic += team * sum(share / strips + 16 * (team > 1) for share in summed)
            traffic += 16 * len(summed) * (team > 1)
            traffic += adds_dq * (tiling.dq_team_warps * (dq_share / dq_strips + 16) + 128 * head_size / rows)
            costs[tiling] = _cost(traffic + 8192 / (strips * width), warps, blocks, stages)
        return min(costs, key=costs.__getitem__, default=None)

    if not on_tensor_cores(dtype, device):
        return None
    if not deterministic and (fused := launch(True, True)):
        return [fused]
    keys, queries = launch(True, False), launch(False, False)
    return [keys, queries] if keys and queries else None


def _share(channels: int, parts: int) -> int:
    return round_up(ceil_div(channels, parts), 16)


def _row_bytes(dtype: str, *sizes: int) -> int:
    return sum(round_up(size * ITEM_BYTES[dtype], 128) for size in sizes)


def _resident_blocks(shared_bytes: int, warps: int, device: Device) -> int:
    return min((device.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES), _WARPS // warps)


def _spare_registers(dtype: str, features: Features, strips: int, columns: int, device: Device) -> int:
    """What addresses, operands and the options leave for sums and scores."""
    for_rows = features.has_window_left + 2 * features.has_alibi + 3 * features.has_range + 4 * features.has_dropout
    for_rows += 4 * (features.has_bias + features.has_mask)
    reads = features.has_bias + features.has_mask + features.has_range + features.has_dropout
    for_split = 24 * strips if dtype == "float32" else 0
    for_copies = 24 if device.architecture < 80 else 0
    # The largest tiles leave no margin. Only Hopper's tensor cores outrun its shared memory enough to need them.
    most = 192 if device.architecture == 90 else 176
    return most - for_split - for_copies - strips * for_rows - min(reads, 2) * columns // 4


def _cost(traffic: float, warps: int, blocks: int, stages: int) -> float:
    """Too few warps leave the units idle, and so do barriers, unless another block fills in."""
    idle = (_WARPS / (warps * blocks)) ** 0.6
    return traffic * idle * (1.15 if blocks == 1 else 1) * (1.05 if stages == 1 else 1)
