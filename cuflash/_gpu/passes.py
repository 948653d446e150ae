"""The small kernels that run before and after the attention kernels of either family."""

import math

from cuflash._gpu import params
from cuflash._gpu.builder import Builder
from cuflash._gpu.launch import Launch
from cuflash._gpu.schedule import strip_schedule
from cuflash._gpu.source import Program
from cuflash._gpu.strides import broadcast_strides, ceil_div, describe_axes, round_up
from cuflash._problem import ArraySpec

_SUMMARY_BLOCK = 64  # as in attention/coverage.cuh
_WARPS = 8


def summarize_ranges(builder: Builder) -> None:
    batch, length = math.prod(builder.problem.batch_shape), builder.problem.q_length
    blocks = batch * ceil_div(length, _SUMMARY_BLOCK)
    builder.add_scratch("key_ranges", 8 * batch * length)
    builder.add_scratch("range_summaries", 16 * blocks)
    builder.launch(builder.program("summarize_ranges", {}, 32, sees_scores=False), blocks)


def summarize_mask(builder: Builder) -> None:
    mask = builder.operands["mask"]
    *plane_strides, query_stride, key_stride = strides = broadcast_strides(mask.spec)
    *planes, queries, keys = (
        size if stride or not size else 1 for size, stride in zip(mask.spec.shape, strides, strict=True)
    )
    shape = (*planes, ceil_div(queries, _SUMMARY_BLOCK), ceil_div(keys, _SUMMARY_BLOCK))
    summary = builder.operands["mask_summary"] = builder.scratch(ArraySpec.compact(shape, "uint8"))

    program = Program(
        "summarize_mask", params.MaskSummary, {"mask_element": builder.features.mask_element}, 32 * _WARPS
    )
    launch = Launch(builder.device, program, ceil_div(math.prod(shape), _WARPS))
    launch.params.planes, launch.params.blocks = describe_axes("mask", planes, plane_strides), math.prod(shape)
    launch.params.queries, launch.params.query_stride = queries, query_stride
    launch.params.keys, launch.params.key_stride = keys, key_stride
    launch.bind(launch.params, "mask", mask)
    launch.bind(launch.params, "summary", summary)
    builder.launches.append(launch)


def add_statistics(builder: Builder) -> None:
    """Room for each query's `RowStatistics`; see attention/gradient.cuh."""
    problem, strips = builder.problem, strip_schedule(builder.problem)
    builder.add_scratch("statistics", strips.units * problem.q_length * (16 if problem.dtype == "float64" else 8))


def prepare_backward(builder: Builder, sums_dq: bool) -> None:
    """With `sums_dq`, later launches get zeroed sums to add dq to, and `convert_dq` must follow them."""
    if sums_dq:
        strips = strip_schedule(builder.problem)
        builder.dq_strips = strips.tiles
        builder.add_scratch("dq_sums", strips.tickets * 16 * round_up(builder.problem.head_size, 16) * 4)
    _launch_on_strips(builder, dq_programs(builder)[0])


def convert_dq(builder: Builder) -> None:
    _launch_on_strips(builder, dq_programs(builder)[1])


def dq_programs(builder: Builder) -> list[Program]:
    """Of `prepare_backward` and `convert_dq`."""
    return [
        builder.program(name, {}, 32 * _WARPS, sees_scores=False, starts_early=starts_early)
        for name, starts_early in (("prepare_backward", False), ("convert_dq", True))
    ]


def sink_gradient(builder: Builder) -> None:
    program = builder.program("sink_gradient", {}, 512, sees_scores=False, shared_bytes=512 * 8)
    builder.launch(program, builder.problem.q_heads)


def _launch_on_strips(builder: Builder, program: Program) -> None:
    strips = strip_schedule(builder.problem)
    builder.launch(program, ceil_div(strips.tickets, _WARPS), strips)
