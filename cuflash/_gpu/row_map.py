"""The tensor maps that tile/tensor_rows.cuh reads through, and explains."""

import math

from cuflash._gpu import params
from cuflash._gpu.driver import TensorMapLayout
from cuflash._gpu.launch import Launch, Operand
from cuflash._problem import ITEM_BYTES, ArraySpec

_WRAP = 2**30


def fits(spec: ArraySpec) -> bool:
    """Whether one 32-bit coordinate reaches every head of every batch entry. It does in arrays up to 32 GiB."""
    return _planes(spec)[0] < 2**31


def bind(launch: Launch, field: params.RowMap, operand: Operand, tile_rows: int) -> None:
    """The operand is as `staging.in_place` leaves it. The map's elements have 16 bits, so fp8 goes in pairs."""
    item_bytes = ITEM_BYTES[operand.spec.dtype]
    planes, plane_stride, field.batch_step, field.head_step = _planes(operand.spec)
    _, length, _, channels = operand.spec.shape
    row_bytes = item_bytes * operand.spec.strides[1]
    layout = TensorMapLayout(
        extents=(channels * item_bytes // 2, tile_rows, _WRAP + length + 1, _WRAP + 1, planes),
        strides=(row_bytes, row_bytes, 2**64 // _WRAP - row_bytes, item_bytes * plane_stride),
        box=(64, tile_rows, 1, 1, 1),
    )
    launch.bind_tensor_map(field.map, layout, operand)


def _planes(spec: ArraySpec) -> tuple[int, int, int, int]:
    """The extent and stride of an axis that steps over both batch and heads, and their strides in its steps."""
    (batch, _, heads, _), (batch_stride, _, head_stride, _) = spec.shape, spec.strides
    stride = math.gcd(batch_stride, head_stride) or 16
    batch_step, head_step = batch_stride // stride, head_stride // stride
    return max(batch - 1, 0) * batch_step + max(heads - 1, 0) * head_step + 1, stride, batch_step, head_step
