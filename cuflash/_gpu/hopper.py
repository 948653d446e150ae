"""Launches of the wgmma and TMA kernels."""

import math
from collections.abc import Mapping

from cuflash._gpu import hopper_tiling, params, passes, row_map
from cuflash._gpu.builder import Builder
from cuflash._gpu.driver import TICKET_COUNTERS, Device
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.source import Constant
from cuflash._problem import Problem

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
    """Whether a KV cache is beyond the copy engine, which widens no fp8, and whose boxes are 8 rows or more."""
    return builder.features.is_quantized or _page_size(builder) % 8 != 0


def _page_size(builder: Builder) -> int:
    return builder.problem.arrays["k"].shape[1] if builder.features.is_paged else 0


def forward(builder: Builder) -> None:
    head_size, value_size = compiled_sizes(builder.problem)
    by_rows = loads_rows(builder)
    tiling = hopper_tiling.forward(head_size, value_size, builder.features, by_rows)
    box_keys = 1 if by_rows else math.gcd(_page_size(builder), tiling.tile_keys)
    rows = {"q": tiling.tile_queries, "out": 16} | ({} if by_rows else {"k": box_keys, "v": box_keys})
    constants = {**tiling._asdict(), "loads_rows": by_rows, "box_keys": box_keys}
    order = builder.schedule(tiling.tile_queries)
    threads = (256 if tiling.warps_per_ring > 1 else 128) + 2 * tiling.tile_queries
    _launch(builder, "forward_hopper", constants, threads, {tiling.tile_keys, value_size}, rows, order)


def backward(builder: Builder) -> None:
    problem = builder.problem
    head_size, value_size = compiled_sizes(problem)
    tilings = hopper_tiling.backward(head_size, value_size, builder.features, problem.deterministic)
    passes.prepare_backward(builder, sums_dq=tilings[0].adds_dq)
    rows = hopper_tiling.BACKWARD_ROWS
    for tiling in tilings:
        dq_columns = hopper_tiling.dq_columns(head_size, tiling.tile_columns)
        queries, keys = (tiling.tile_columns, rows) if tiling.key_rows else (rows, tiling.tile_columns)
        results = ("dk", "dv") if tiling.key_rows else ("dq",)
        _launch(
            builder,
            "backward_hopper",
            {**tiling._asdict(), "dq_columns": dq_columns},
            threads=384,
            widths={tiling.tile_columns, head_size, value_size, dq_columns},
            tile_rows={"q": queries, "dout": queries, "k": keys, "v": keys, **dict.fromkeys(results, 16)},
            order=builder.schedule(rows, tiling.key_rows),
        )
    if tilings[0].adds_dq:
        passes.convert_dq(builder)


def _launch(
    builder: Builder,
    name: str,
    constants: Mapping[str, Constant],
    threads: int,
    widths: set[int],
    tile_rows: Mapping[str, int],
    order: params.Schedule,
) -> None:
    program = builder.program(
        name,
        {**constants, "ticket_counters": TICKET_COUNTERS},
        threads,
        structure=params.HopperParams,
        shared_bytes=hopper_tiling.SHARED_BYTES,
        wgmma_widths=frozenset(widths),
        starts_early=builder.problem.backward,
    )
    launch = builder.launch(program, min(order.tickets, builder.device.multiprocessors), order)
    launch.bind_ticket_counter(launch.params.call.schedule)
    for tensor, rows in tile_rows.items():
        field = launch.params.result if tensor in ("out", "dq", "dk") else getattr(launch.params, tensor)
        row_map.bind(launch, field, builder.operands[tensor], rows)
