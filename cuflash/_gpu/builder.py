"""Collects a plan: where each array lies, the workspace, and the launches in order."""

import math
from collections.abc import Mapping
from ctypes import Structure
from typing import Any

from cuflash import _dropout
from cuflash._gpu import params, staging
from cuflash._gpu.driver import Device
from cuflash._gpu.features import Features, factors, shape_constants
from cuflash._gpu.launch import WORKSPACE, Launch, Operand, Plan, Upload
from cuflash._gpu.schedule import schedule, segment_count
from cuflash._gpu.source import Constant, Program
from cuflash._gpu.strides import broadcast_strides, ceil_div, fold, round_up
from cuflash._problem import ITEM_BYTES, ArraySpec, Decode, Problem

MAX_LENGTH = 10**9  # so that a row plus an offset fits 32 bits
_OPEN = 2**31 - 1
_AXES = {"h": "head_stride", "q": "query_stride", "k": "key_stride"}


class Builder:
    """On creation it brings host options to the device and stages tensors; `finish` copies staged results back."""

    def __init__(self, problem: Problem, device: Device) -> None:
        if (longest := max(problem.q_length, problem.kv_length)) >= MAX_LENGTH:
            raise ValueError(f"sequences on the GPU must be shorter than {MAX_LENGTH}, got {longest}")
        self.problem, self.device, self.features = problem, device, Features.of(problem)
        self.operands = {name: Operand(spec, source) for source, (name, spec) in enumerate(problem.arrays.items())}
        self.launches: list[Launch] = []
        self.dq_strips = 0
        self.group = problem.q_heads // max(problem.kv_heads, 1)
        self.shares = 1  # of a group's query heads; see head_shares.py
        self.most_decoded = _OPEN  # over a cache, the forward kernels take the sequences with more queries
        self._last_launches: list[Launch] = []
        self._inline: list[int] = []
        self._workspace_bytes = 0
        for name, operand in self.operands.items():
            if self.features.is_cached and name in ("k", "v"):
                continue  # a cache is never copied
            if name in params.TENSORS:
                self.operands[name] = self._stage(name, operand)
            elif operand.spec.on_host:
                self.operands[name] = self._bring_from_host(name, operand)

    def scratch(self, spec: ArraySpec) -> Operand:
        """A compact, uninitialised array in the workspace."""
        operand = Operand(spec, WORKSPACE, self._workspace_bytes)
        self._workspace_bytes += round_up(max(math.prod(spec.shape) * ITEM_BYTES[spec.dtype], 1), 256)
        return operand

    def add_scratch(self, name: str, size: int) -> None:
        """Gives later launches `size` bytes as `call.<name>`."""
        self.operands[name] = self.scratch(ArraySpec.compact((size,), "uint8"))._replace(
            spec=ArraySpec((), (), "uint8")
        )

    def program(
        self,
        name: str,
        constants: Mapping[str, Constant],
        threads: int,
        *,
        structure: type[Structure] = params.Attention,
        sees_scores: bool = True,
        **more: Any,
    ) -> Program:
        """A kernel that takes `params.Attention`. Unless it `sees_scores`, one variant serves all options."""
        features = self.features if sees_scores else Features()
        batch_axes = len(self._fold_batch()[0])
        common = {**shape_constants(self.problem), **features._asdict(), "batch_axes": batch_axes}
        return Program(name, structure, {**common, **constants}, threads, **more)

    def schedule(self, tile_rows: int, key_rows: bool = False, tile_heads: int = 1) -> params.Schedule:
        return schedule(self.problem, self.device, tile_rows, key_rows, self.shares, tile_heads)

    def launch(self, program: Program, blocks: int, schedule: params.Schedule | None = None) -> Launch:
        """Appends a launch of such a kernel, with the whole call described."""
        launch = Launch(self.device, program, blocks)
        call = getattr(launch.params, "call", launch.params)
        call.schedule = schedule or params.Schedule()
        self._describe_numbers(call)
        self._describe_arrays(call, launch)
        self.launches.append(launch)
        return launch

    def finish(self) -> Plan:
        return Plan(self.device, self.launches + self._last_launches, self._inline, self._workspace_bytes)

    def _stage(self, name: str, operand: Operand) -> Operand:
        if spec := staging.in_place(operand.spec):
            return operand._replace(spec=spec)
        copy = self.scratch(staging.compact(operand.spec))
        is_input = name not in (("dq", "dk", "dv") if self.problem.backward else ("out",))
        if 0 not in operand.spec.shape:
            launches = self.launches if is_input else self._last_launches
            launches.append(staging.repack(self.device, name, operand, copy, to_compact=is_input))
        return copy

    def _bring_from_host(self, name: str, operand: Operand) -> Operand:
        if math.prod(operand.spec.shape) == 1 and name != "block_table":
            self._inline.append(operand.source)
            return operand
        copy = self.scratch(ArraySpec.compact(operand.spec.shape, operand.spec.dtype))
        self.launches.append(Upload(self.device, operand.source, copy))
        return copy

    def _fold_batch(self) -> tuple[list[int], dict[str, list[int]]]:
        """As few batch axes as the options' strides allow, and those strides."""
        shape, strides = self.problem.sequence_shape, {}
        for name in params.OPTIONS.keys() & self.operands.keys():
            spec = self.operands[name].spec
            leading = broadcast_strides(spec)[: len(spec.shape) - len(params.OPTIONS[name])]
            strides[name] = leading or (0,) * len(shape)
        extents, folded = fold(shape, list(strides.values()))
        if len(extents) > params.MAX_BATCH_AXES:
            raise ValueError(
                f"the options broadcast over the batch axes {shape} in a way that keeps {len(extents)} of them apart, "
                f"and the limit on the GPU is {params.MAX_BATCH_AXES}; reshape the batch to fewer axes"
            )
        return extents, dict(zip(strides, folded, strict=True))

    def _describe_numbers(self, call: params.Attention) -> None:
        problem = self.problem
        call.sequences, call.dq_strips = math.prod(problem.sequence_shape), self.dq_strips
        call.q_length, call.kv_length = problem.q_length, problem.kv_length
        call.q_heads, call.heads_per_kv_head = problem.q_heads, self.group
        call.window_left, call.window_right = (_OPEN if side is None else min(side, _OPEN) for side in problem.window)
        call.by_heads_per_kv_head = params.Divisor.of(call.heads_per_kv_head)
        call.heads_per_share, call.by_shares = ceil_div(self.group, self.shares), params.Divisor.of(self.shares)
        call.dropout_threshold = _dropout.threshold(problem.dropout)
        if isinstance(problem, Decode):
            self._describe_cache(call, problem)
        numbers = factors(problem, self.features)
        call.float_factors, call.double_factors = params.FloatFactors(**numbers), params.DoubleFactors(**numbers)

    def _describe_cache(self, call: params.Attention, problem: Decode) -> None:
        pages, call.page_size = problem.arrays["k"].shape[:2]
        call.by_page_size = params.Divisor.of(call.page_size)
        call.pages, call.most_decoded = min(pages, _OPEN), self.most_decoded
        call.long_segment_count = segment_count(problem) if problem.packed else 0
        if draft := problem.arrays.get("draft_mask"):
            call.draft_length = draft.shape[-1]
        if table := problem.arrays.get("cos"):
            call.rotary_positions, call.rotary_pairs = min(table.shape[0], _OPEN), table.shape[1]
            call.rotary_interleaved = problem.rotary_interleaved

    def _describe_arrays(self, call: params.Attention, launch: Launch) -> None:
        extents, batch_strides = self._fold_batch()
        call.batch_extents[: len(extents)] = [max(extent, 1) for extent in extents]  # the kernels divide by them
        for name, operand in self.operands.items():
            if name == "bias" and not self.features.has_bias:
                continue  # with no scores, the kernels are compiled without its type
            field, spec = getattr(call, name), operand.spec
            launch.bind(field, "data", operand)
            if name in params.TENSORS:
                field.batch_stride, field.row_stride, field.head_stride, field.channel_stride = spec.strides
                field.channels = spec.shape[-1]
                continue
            field.kind = params.INLINE if spec.on_host else params.KINDS.get(spec.dtype, params.OTHER)
            field.batch_strides[: len(extents)] = batch_strides[name]
            for axis, stride in zip(reversed(params.OPTIONS[name]), reversed(broadcast_strides(spec)), strict=False):
                setattr(field, _AXES[axis], stride)
