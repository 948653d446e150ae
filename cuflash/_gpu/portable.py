"""Launches of the mma.sync kernels, and of the simple ones that take what those cannot."""

import math
from collections.abc import Mapping

from cuflash._gpu import params, passes, portable_tiling
from cuflash._gpu.builder import Builder
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.launch import MAX_BLOCKS
from cuflash._gpu.source import Constant
from cuflash._gpu.strides import ceil_div, round_up

_SIMPLE_WARPS = 4
_BIAS_WARPS = 8


def forward(builder: Builder) -> None:
    dtype, (head_size, value_size) = builder.problem.dtype, compiled_sizes(builder.problem)
    tiling = portable_tiling.forward(dtype, head_size, value_size, builder.features, builder.device)
    if tiling is None:
        _launch_simple(builder, "forward_simple", False, [value_size])
        return
    shared_bytes = tiling.shared_bytes(dtype, head_size)
    _launch(builder, "forward_portable", tiling._asdict(), tiling.warps, tiling.tile_queries, shared_bytes)


def backward(builder: Builder) -> None:
    problem, sizes = builder.problem, compiled_sizes(builder.problem)
    tilings = portable_tiling.backward(problem.dtype, *sizes, builder.features, problem.deterministic, builder.device)
    sums_dq = tilings is not None and tilings[0].adds_dq
    passes.add_statistics(builder)
    passes.prepare_backward(builder, sums_dq)
    if tilings is None:
        _launch_simple(builder, "backward_simple", True, list(sizes))
        _launch_simple(builder, "backward_simple", False, [sizes[0]])
        return
    for tiling in tilings:
        shared_bytes = tiling.shared_bytes(problem.dtype, *sizes)
        _launch(builder, "backward_portable", tiling._asdict(), tiling.warps, tiling.tile_rows, shared_bytes)
    if sums_dq:
        passes.convert_dq(builder)


def bias_gradient(builder: Builder) -> None:
    """Follows the backward pass of either family."""
    problem, dbias = builder.problem, builder.problem.arrays["dbias"]
    if 0 in dbias.shape:
        return
    keys, real_bytes = (32, 8) if problem.dtype == "float64" else (64, 4)
    extents = (*problem.batch_shape, problem.q_heads, ceil_div(problem.q_length, 16), ceil_div(problem.kv_length, keys))
    patches = math.prod(extent for extent, own in zip(extents, dbias.shape, strict=True) if own > 1)
    terms = math.prod(extents) // patches
    if (count := max(patches, terms)) > MAX_BLOCKS // 2:
        raise ValueError(f"dbias needs {count} tiles, and the limit is {MAX_BLOCKS // 2}; split the batch")
    # Warps with patches of their own share keys in the cache, so they share a patch only to fill the card.
    group = 1
    while group < min(terms, _BIAS_WARPS) and patches * group < 32 * builder.device.multiprocessors:
        group *= 2
    constants = {"tile_keys": keys, "dbias_element": dbias.dtype, **_common(builder)}
    shared_bytes = _BIAS_WARPS * 16 * (keys + 8) * real_bytes
    program = builder.program("bias_gradient", constants, 32 * _BIAS_WARPS, shared_bytes=shared_bytes)
    order = params.Schedule(tickets=patches, units=terms, group=group)
    builder.launch(program, ceil_div(patches * group, _BIAS_WARPS), order)


def refine_deltas(builder: Builder) -> None:
    """Follows the backward pass of either family."""
    _launch(builder, "refine_deltas", {"tile_columns": 32}, _SIMPLE_WARPS, 16 * _SIMPLE_WARPS, 0)


def _common(builder: Builder) -> dict[str, Constant]:
    """For attention/rows.cuh and tile/direct.cuh."""
    return {
        "lacks_channels": any(builder.operands[name].spec.shape[-1] % 16 for name in ("q", "v")),
        "on_tensor_cores": portable_tiling.on_tensor_cores(builder.problem.dtype, builder.device),
    }


def _launch_simple(builder: Builder, name: str, key_rows: bool, summed_sizes: list[int]) -> None:
    most = (128 if builder.problem.dtype == "float64" else 256) // (1 + builder.problem.backward)
    passes_needed = ceil_div(max(summed_sizes), most)
    channels = round_up(ceil_div(max(summed_sizes), passes_needed), 16)
    constants = {"key_rows": key_rows, "tile_columns": 16, "pass_channels": channels}
    _launch(builder, name, constants, _SIMPLE_WARPS, 16 * _SIMPLE_WARPS, 0)


def _launch(
    builder: Builder, name: str, constants: Mapping[str, Constant], warps: int, tile_rows: int, shared_bytes: int
) -> None:
    order = builder.schedule(tile_rows, bool(constants.get("key_rows")))
    program = builder.program(name, {**constants, **_common(builder)}, 32 * warps, shared_bytes=shared_bytes)
    builder.launch(program, order.tickets, order)
