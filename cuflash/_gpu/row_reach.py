"""attention/row_loads.cuh finds a head's rows, and a sequence's entries in the page table, by 32-bit offsets."""

from collections.abc import Mapping
from typing import NamedTuple

from cuflash._gpu import params
from cuflash._gpu.launch import Operand
from cuflash._problem import ITEM_BYTES

_CHUNK_SHIFT = 4


class Reach(NamedTuple):
    shift: int  # The steps count units of 2**shift bytes.
    k_steps: params.RowSteps
    v_steps: params.RowSteps


def of(operands: Mapping[str, Operand]) -> Reach | None:
    """With the smallest unit that serves, if any does. The caches are as `staging.in_place` leaves them."""
    table = operands.get("block_table")
    if table and (table.spec.shape[-1] - 1) * abs(table.spec.strides[-1]) >= 2**31:
        return None
    spans, farthest = [], 0
    for cache in (operands[name].spec for name in "kv"):
        page, row = (stride * ITEM_BYTES[cache.dtype] for stride in cache.strides[:2])
        spans += [page, row]
        farthest = max(farthest, (cache.shape[0] - 1) * page + (cache.shape[1] - 1) * row)
    shift = max((farthest // (2**32 - 1)).bit_length(), _CHUNK_SHIFT)  # The last offset stands for no row.
    if any(span % (1 << shift) for span in spans):
        return None
    steps = [span >> shift for span in spans]
    return Reach(shift, params.RowSteps(*steps[:2]), params.RowSteps(*steps[2:]))
