"""Compact copies of the tensors that the attention kernels cannot reach in place."""

import math

from cuflash._gpu import params, row_map
from cuflash._gpu.driver import Device
from cuflash._gpu.features import WORDS
from cuflash._gpu.launch import Launch, Operand
from cuflash._gpu.source import Program
from cuflash._gpu.strides import broadcast_strides, ceil_div, describe_axes, fold, round_up
from cuflash._problem import ITEM_BYTES, ArraySpec

_THREADS = 256
_MAX_ROW_BYTES = 2**31 - 1  # from one row to the next; see tile/global_rows.cuh


def in_place(spec: ArraySpec) -> ArraySpec | None:
    """The tensor as `params.Tensor` and a tensor map need it, with one batch axis, if its strides allow."""
    *batch_strides, row, head, channel = broadcast_strides(spec)
    extents, ((batch, *_),) = fold(spec.shape[:-3], [batch_strides])
    spans = [count * ITEM_BYTES[spec.dtype] for count in (batch, row, head, spec.shape[-1])]
    usable = spec.aligned and len(extents) == 1 and channel == 1 and 0 not in spec.shape
    if not usable or spans[1] > _MAX_ROW_BYTES or any(span % 16 or not 0 <= span < 2**38 for span in spans):
        return None
    folded = spec._replace(shape=(extents[0], *spec.shape[-3:]), strides=(batch, row, head, 1))
    return folded if row_map.fits(folded) else None


def compact(spec: ArraySpec) -> ArraySpec:
    channels = round_up(spec.shape[-1], 16 // ITEM_BYTES[spec.dtype])
    if (row_bytes := spec.shape[-2] * channels * ITEM_BYTES[spec.dtype]) > _MAX_ROW_BYTES:
        raise ValueError(f"the heads of one token take {row_bytes} bytes, and the limit on the GPU is {_MAX_ROW_BYTES}")
    return ArraySpec.compact((math.prod(spec.shape[:-3]), *spec.shape[-3:-1], channels), spec.dtype)


def repack(device: Device, name: str, strided: Operand, copy: Operand, to_compact: bool) -> Launch:
    spec, size = strided.spec, ITEM_BYTES[strided.spec.dtype]
    chunks = math.prod(copy.spec.shape) * size // 16
    program = Program("repack", params.Repack, {"word": WORDS[size]}, _THREADS)
    launch = Launch(device, program, ceil_div(chunks, _THREADS))
    launch.params.rows = describe_axes(name, spec.shape[:-1], spec.strides[:-1])
    launch.params.channels, launch.params.channel_stride = spec.shape[-1], spec.strides[-1]
    launch.params.chunks, launch.params.to_compact = chunks, to_compact
    launch.bind(launch.params, "strided", strided)
    launch.bind(launch.params, "compact", copy)
    return launch
