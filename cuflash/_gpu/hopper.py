"""Launches of the wgmma and TMA kernels."""

import math
from collections.abc import Mapping

from cuflash._gpu import hopper_choice, hopper_tiling, params, passes, row_map, row_reach
from cuflash._gpu.builder import Builder
from cuflash._gpu.driver import TICKET_COUNTERS, Device
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.launch import Launch
from cuflash._gpu.source import Constant, Program
from cuflash._problem import Decode, Problem

MAX_HEAD_SIZE = 256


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
    return hopper_tiling.loads_rows(*compiled_sizes(builder.problem), builder.features, _page_size(builder))


def _page_size(builder: Builder) -> int:
    return builder.problem.arrays["k"].shape[1] if builder.features.is_paged else 0


def forward(builder: Builder) -> None:
    tilings = _forward_tilings(builder)
    builder.device.preload([_forward_program(builder, tiling) for tiling in tilings])

    tiling = hopper_choice.fastest(builder, tilings)
    maps = {"q": ("q", tiling.tile_tokens), "result": ("out", 16)}
    if _box_keys(builder, tiling) > 1:
        maps |= {name: (name, _box_keys(builder, tiling)) for name in ("k", "v")}
    order = builder.schedule(tiling.ticket_tokens, tile_heads=tiling.ticket_heads)
    launch = _launch(builder, _forward_program(builder, tiling), maps, order)
    if reach := _reach(builder):
        launch.params.k_steps, launch.params.v_steps = reach.k_steps, reach.v_steps


def _reach(builder: Builder) -> row_reach.Reach | None:
    return row_reach.of(builder.operands) if loads_rows(builder) else None


def _forward_tilings(builder: Builder) -> list[hopper_tiling.Forward]:
    problem = builder.problem
    # Heads gain from sharing a tile only where it meets an edge.
    has_edges = builder.features.is_cached or problem.packed or problem.window != (None, None)
    tilings = hopper_tiling.forward(
        *compiled_sizes(problem),
        builder.features,
        _page_size(builder),
        problem.packed,
        builder.group if has_edges else 1,
    )
    # A tiling shapes the sums, so the batch must then have no say in it.
    return tilings[:1] if isinstance(problem, Decode) and problem.batch_invariant else tilings


def _box_keys(builder: Builder, tiling: hopper_tiling.Forward) -> int:
    """How many keys one lookup finds."""
    if tiling.lands_boxes:
        return math.gcd(_page_size(builder), tiling.tile_keys // 4, 32)  # of one warp's
    return 1 if loads_rows(builder) else math.gcd(_page_size(builder), tiling.tile_keys)


def _forward_program(builder: Builder, tiling: hopper_tiling.Forward) -> Program:
    widens, value_size = builder.features.is_quantized, compiled_sizes(builder.problem)[1]
    reach, page_size = _reach(builder), _page_size(builder)
    knows_page_size = reach is not None and page_size.bit_count() == 1
    constants = {
        **tiling._asdict(),
        "factor": "float16" if widens else builder.problem.dtype,
        "box_keys": _box_keys(builder, tiling),
        "loads_rows": loads_rows(builder),
        "knows_page_size": knows_page_size,
        "page_shift": page_size.bit_length() - 1 if knows_page_size else 0,
        "row_shift": reach.shift if reach else 0,
    }
    threads = 128 * tiling.loaders + 2 * tiling.tile_queries
    parts = (128, value_size - 128) if threads > 384 and value_size > 192 else (value_size,)  # see tile/warpgroup.cuh
    return _program(builder, "forward_hopper", constants, threads, {tiling.tile_keys, *parts})


def backward(builder: Builder) -> None:
    rows, ways = hopper_tiling.BACKWARD_ROWS, _backward_ways(builder)
    programs = {tiling: _backward_program(builder, tiling) for way in ways for tiling in way}
    dq_passes = passes.dq_programs(builder) if any(tiling.adds_dq for tiling in programs) else []
    builder.device.preload([*programs.values(), *dq_passes])

    tilings = ways[-1] if hopper_choice.sees_few_keys(builder) else ways[0]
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


def _backward_program(builder: Builder, tiling: hopper_tiling.Backward) -> Program:
    return _program(
        builder, "backward_hopper", tiling._asdict(), 384, {tiling.tile_columns, *compiled_sizes(builder.problem)}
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
        cluster_blocks=constants.get("cluster_blocks", 1),
    )


def _launch(builder: Builder, program: Program, maps: Mapping[str, tuple[str, int]], order: params.Schedule) -> Launch:
    """`maps` has, for fields of `params.HopperParams`, the tensor and the rows of a box."""
    clusters = min(order.tickets, max(builder.device.multiprocessors // program.cluster_blocks, 1))
    launch = builder.launch(program, clusters * program.cluster_blocks, order)
    launch.bind_ticket_counter(launch.params.call.schedule)
    for field, (tensor, rows) in maps.items():
        row_map.bind(launch, getattr(launch.params, field), builder.operands[tensor], rows)
    return launch
