"""Launches of the kernel that merges results over disjoint keys."""

import math
from collections.abc import Sequence

from cuflash._gpu import params
from cuflash._gpu.driver import Device
from cuflash._gpu.launch import WORKSPACE, Launch, Operand, Plan
from cuflash._gpu.source import Constant, Program
from cuflash._gpu.strides import ceil_div, fold, has_whole_chunks, round_up
from cuflash._problem import ITEM_BYTES, ArraySpec, Merge

_THREADS = 256

_Part = tuple[Operand, Operand]  # out and lse


def plan(problem: Merge, device: Device) -> Plan:
    """More parts than one launch can name are merged into the workspace first, a launch's worth at a time."""
    operands = {name: Operand(spec, source) for source, (name, spec) in enumerate(problem.arrays.items())}
    parts = [(operands[f"out{index}"], operands[f"lse{index}"]) for index in range(problem.parts)]
    result = operands["out"], operands["lse"]
    launches, workspace_bytes, totals = [], 0, None
    while len(parts) > params.MERGED_PARTS:
        scratch = []
        for operand in (*result, result[1]):
            spec = ArraySpec.compact(operand.spec.shape, result[1].spec.dtype)
            scratch.append(Operand(spec, WORKSPACE, workspace_bytes))
            workspace_bytes += round_up(math.prod(spec.shape) * ITEM_BYTES[spec.dtype], 256)
        merged = scratch[0], scratch[1]
        launches.append(_launch(device, parts[: params.MERGED_PARTS], merged, totals, scratch[2]))
        parts, totals = [merged, *parts[params.MERGED_PARTS :]], scratch[2]
    return Plan(device, [*launches, _launch(device, parts, result, totals, None)], (), workspace_bytes)


def _launch(
    device: Device, parts: Sequence[_Part], result: _Part, first_totals: Operand | None, result_totals: Operand | None
) -> Launch:
    everything, out = [result, *parts], result[0].spec
    strides = []
    for part_out, part_lse in everything:
        *batch, head, row = part_lse.spec.strides
        strides += [part_out.spec.strides[:-1], (*batch, row, head)]
    extents, folded = fold(out.shape[:-1], strides)
    if len(extents) > params.MAX_AXES:
        raise ValueError(f"the parts have {len(extents)} axes that cannot be merged; the limit is {params.MAX_AXES}")

    alike = all(part.spec.dtype == out.dtype and has_whole_chunks(part.spec) for part, _ in everything)
    chunk = 16 // ITEM_BYTES[out.dtype] if alike else 1
    constants: dict[str, Constant] = {
        "element": result[1].spec.dtype,
        "out_element": out.dtype,
        "chunk": chunk,
        "rank": len(extents),
    }
    chunks = math.prod(out.shape) // chunk
    launch = Launch(device, Program("merge", params.Merge, constants, _THREADS), ceil_div(chunks, _THREADS))
    launch.params.extents[: len(extents)] = extents
    launch.params.chunks, launch.params.row_chunks, launch.params.count = chunks, out.shape[-1] // chunk, len(parts)
    for name, totals in (("first_totals", first_totals), ("result_totals", result_totals)):
        if totals:
            launch.bind(launch.params, name, totals)
    fields = [rows for part in (launch.params.result, *launch.params.parts) for rows in (part.out, part.lse)]
    for rows, operand, own in zip(fields, (operand for part in everything for operand in part), folded, strict=False):
        rows.strides[: len(own)], rows.channel_stride = own, operand.spec.strides[-1]
        rows.kind = params.KINDS[operand.spec.dtype]
        launch.bind(rows, "data", operand)
    return launch
