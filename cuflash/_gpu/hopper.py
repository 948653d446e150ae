"""Launches of the wgmma and TMA kernels."""

import math
from collections.abc import Mapping

from cuflash._gpu import hopper_tiling, params, passes, row_map
from cuflash._gpu.builder import Builder
from cuflash._gpu.driver import TICKET_COUNTERS, Device
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.source import Constant, Program
from cuflash._problem import Problem

MAX_HEAD_SIZE = 256
_SHORT_WORK = 650  # visible keys times head size, for each multiprocessor: near where the two ways tie on an H100


def refusal(problem: Problem, device: Device) -> str | None:
    """Why these kernels cannot serve, if they cannot."""
    if device.architecture != 90:
        return f"needs a Hopper GPU (sm_90), got sm_{device.architecture}"
    if problem.dtype not in ("float16", "bfloat16"):
        return f"takes float16 and bfloat16, got {problem.dtype}"
    if (size := max(problem.head_size, problem.value_size)) > MAX_HEAD_SIZE:
        return f"takes head sizes up to {MAX_HEAD_SIZE}, got {size}"
    return None


def loads_rows(builder: Builder) -> bool:
    """Whether a KV cache is beyond the copy engine, which widens no fp8, and whose boxes are 8 rows or more."""
    return builder.features.is_quantized or _page_size(builder) % 8 != 0


def _page_size(builder: Builder) -> int:
    return builder.problem.arrays["k"].shape[1] if builder.features.is_paged else 0


def forward(builder: Builder) -> None:
    head_size, value_size = compiled_sizes(builder.problem)
    by_rows = loads_rows(builder)
    tiling = hopper_tiling.forward(head_size, value_size, builder.features, by_rows)
    box_keys = 1 if by_rows else math.gcd(_page_size(builder), tiling.tile_keys)
    constants = {**tiling._asdict(), "loads_rows": by_rows, "box_keys": box_keys}
    threads = (256 if tiling.warps_per_ring > 1 else 128) + 2 * tiling.tile_queries
    program = _program(builder, "forward_hopper", constants, threads, {tiling.tile_keys, value_size})
    maps = {"q": ("q", tiling.tile_queries), "result": ("out", 16)}
    if not by_rows:
        maps |= {"k": ("k", box_keys), "v": ("v", box_keys)}
    _launch(builder, program, maps, builder.schedule(tiling.tile_queries))


def backward(builder: Builder) -> None:
    rows, ways = hopper_tiling.BACKWARD_ROWS, _backward_ways(builder)
    # Lengths choose among the ways, and no length may need a kernel that another did not.
    programs = {tiling: _backward_program(builder, tiling) for way in ways for tiling in way}
    dq_passes = passes.dq_programs(builder) if any(tiling.adds_dq for tiling in programs) else []
    builder.device.preload([*programs.values(), *dq_passes])

    tilings = ways[-1] if _is_short(builder) else ways[0]
    passes.add_statistics(builder)
    if tilings[0].adds_dq:
        passes.prepare_backward(builder, sums_dq=True)
    for tiling in tilings:
        queries, keys = (tiling.tile_columns, rows) if tiling.key_rows else (rows, tiling.tile_columns)
        maps = {"q": ("q", queries), "dout": ("dout", queries), "k": ("k", keys), "v": ("v", keys)}
        if tiling.key_rows:
            maps |= {"result": ("dk", 16), "other": ("dv", 16)}
        else:
            maps |= {"result": ("dq", 16), "other": ("out", rows)}
        _launch(builder, programs[tiling], maps, builder.schedule(rows, tiling.key_rows))
    if tilings[0].adds_dq:
        passes.convert_dq(builder)


def _backward_ways(builder: Builder) -> list[list[hopper_tiling.Backward]]:
    """The launches that suit long sequences, and then those for short ones."""
    sizes, features = compiled_sizes(builder.problem), builder.features
    fewest = hopper_tiling.backward(*sizes, features, may_add_dq=not builder.problem.deterministic)
    if hopper_tiling.option_registers(features):  # A launch for dq alone would apply the options a second time.
        return [fewest]
    return [fewest, hopper_tiling.backward(*sizes, features, may_add_dq=False)]


def _is_short(builder: Builder) -> bool:
    """Whether a query sees so few keys that two more products cost less than zeroing and rounding its sums of dq."""
    problem, (left, right) = builder.problem, builder.problem.window
    if builder.schedule(hopper_tiling.BACKWARD_ROWS).tickets < 2 * builder.device.multiprocessors:
        return False  # The sums stay in L2, and two launches that barely fill the card would take turns.
    keys = problem.kv_length
    if problem.packed:  # The lengths are unknown here, and the long sequences have most of the queries.
        keys = min(keys, 2 * keys // max(problem.sequence_shape[0], 1))
    if right is not None:
        keys = min(keys, keys - min(problem.q_length, keys) // 2 + right, keys if left is None else left + right + 1)
    return keys * max(compiled_sizes(problem)) < _SHORT_WORK * builder.device.multiprocessors


def _backward_program(builder: Builder, tiling: hopper_tiling.Backward) -> Program:
    head_size, value_size = compiled_sizes(builder.problem)
    dq_columns = hopper_tiling.dq_columns(head_size, tiling.tile_columns)
    constants = {**tiling._asdict(), "dq_columns": dq_columns}
    return _program(
        builder, "backward_hopper", constants, 384, {tiling.tile_columns, head_size, value_size, dq_columns}
    )


def _program(builder: Builder, name: str, constants: Mapping[str, Constant], threads: int, widths: set[int]) -> Program:
    return builder.program(
        name,
        {**constants, "ticket_counters": TICKET_COUNTERS},
        threads,
        structure=params.HopperParams,
        shared_bytes=hopper_tiling.SHARED_BYTES,
        wgmma_widths=frozenset(widths),
        starts_early=True,
    )


def _launch(builder: Builder, program: Program, maps: Mapping[str, tuple[str, int]], order: params.Schedule) -> None:
    """`maps` has, for fields of `params.HopperParams`, the tensor and the rows of a box."""
    launch = builder.launch(program, min(order.tickets, builder.device.multiprocessors), order)
    launch.bind_ticket_counter(launch.params.call.schedule)
    for field, (tensor, rows) in maps.items():
        row_map.bind(launch, getattr(launch.params, field), builder.operands[tensor], rows)
