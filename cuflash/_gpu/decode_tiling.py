"""Tile sizes for decoding. They follow from shapes and from the card, never from lengths."""

import functools
from itertools import product
from typing import NamedTuple

from cuflash._gpu.driver import Device
from cuflash._gpu.portable_tiling import on_tensor_cores, resident_blocks
from cuflash._gpu.strides import ceil_div, round_up
from cuflash._problem import ITEM_BYTES

_BOOKKEEPING_BYTES = 1024
_STAGE_BYTES = 65536


class Shape(NamedTuple):
    dtype: str
    is_quantized: bool
    head_size: int  # both in multiples of 16
    value_size: int
    rows: int  # the query heads of one KV head, times the tokens that a sequence is expected to have
    heads: int  # how many neighbouring KV heads are best read together


class Tiling(NamedTuple):
    """See kernels/decode.cu and attention/pieces.cuh. With no stages, it is one of kernels/decode_simple.cu."""

    unit_heads: int
    tile_rows: int
    tile_keys: int
    slices: int
    bands: int
    band_channels: int
    stages: int
    resident_blocks: int

    @property
    def warps(self) -> int:
        return self.unit_heads * self.tile_rows // 16 * self.slices * self.bands

    def stage_bytes(self, shape: Shape) -> int:
        item_bytes = 1 if shape.is_quantized else ITEM_BYTES[shape.dtype]
        sizes = shape.head_size, self.bands * self.band_channels
        return self.unit_heads * self.tile_keys * sum(round_up(size * item_bytes, 128) for size in sizes)

    def shared_bytes(self, shape: Shape) -> int:
        if not self.stages:
            return 0
        rows = self.unit_heads * self.tile_rows
        queries = rows * round_up(shape.head_size * ITEM_BYTES[shape.dtype], 128)
        results = self.slices * rows * (4 * self.bands * self.band_channels + 40)
        return queries + round_up(max(self.stages * self.stage_bytes(shape), results), 1024) + _BOOKKEEPING_BYTES


@functools.lru_cache(maxsize=256)  # a cache that grows by a token is a new problem every time
def choose(shape: Shape, device: Device) -> Tiling:
    is_narrow = ITEM_BYTES[shape.dtype] == 2
    multiplies = is_narrow if shape.is_quantized else on_tensor_cores(shape.dtype, device)
    # The products of wider float32 heads do not fit the registers.
    if multiplies and (is_narrow or shape.head_size <= 192) and (costs := dict(_candidates(shape, device))):
        return min(costs, key=costs.__getitem__)
    bands = ceil_div(shape.value_size, 64)
    return Tiling(1, 16, 16, 1, bands, _band(shape, bands), stages=0, resident_blocks=max(8 // bands, 1))


def _band(shape: Shape, bands: int) -> int:
    return round_up(ceil_div(shape.value_size, bands), 16)


def _candidates(shape: Shape, device: Device) -> list[tuple[Tiling, tuple[int, ...]]]:
    """Those that fit, each with what speaks against it, the weightiest first."""
    is_narrow = ITEM_BYTES[shape.dtype] == 2
    # Turing's copies pass through the registers.
    widest = (256 if device.architecture >= 80 else 128) if is_narrow else 64
    bands = 1 << (ceil_div(shape.value_size, widest) - 1).bit_length()
    band = _band(shape, bands)
    found: list[tuple[Tiling, tuple[int, ...]]] = []
    together = [count for count in (1, 2, 4) if shape.heads % count == 0]
    for heads, rows, slices, slice_keys, stages in product(together, (16, 32, 64), (1, 2, 4, 8), (16, 32, 64), (1, 2)):
        tiling = Tiling(heads, rows, slices * slice_keys, slices, bands, band, stages, resident_blocks=1)
        blocks = min(resident_blocks(tiling.shared_bytes(shape), tiling.warps, device), 2)
        sums = band // 2 + slice_keys // 2
        if not blocks or not 4 <= tiling.tile_keys // tiling.warps <= 32 or sums > (136 if is_narrow else 48):
            continue
        stage_bytes = tiling.stage_bytes(shape)
        misfit = abs(rows.bit_length() - min(max(shape.rows - 1, 8).bit_length() + 1, 7))
        cost = misfit, -stages, -min(blocks * tiling.warps, 8), -heads, blocks, abs(stage_bytes - _STAGE_BYTES)
        found.append((tiling._replace(resident_blocks=blocks), cost))
    return found
