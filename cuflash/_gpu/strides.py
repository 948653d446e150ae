"""Arithmetic on shapes and strides."""

from collections.abc import Sequence

from cuflash._gpu import params
from cuflash._problem import ITEM_BYTES, ArraySpec


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def broadcast_strides(spec: ArraySpec) -> tuple[int, ...]:
    """The strides, with 0 for the axes of length 1."""
    return tuple(stride if extent > 1 else 0 for extent, stride in zip(spec.shape, spec.strides, strict=True))


def has_whole_chunks(spec: ArraySpec) -> bool:
    """Whether the rows along its last axis can be moved 16 bytes at a time."""
    *strides, channel_stride = broadcast_strides(spec)
    spans = (count * ITEM_BYTES[spec.dtype] for count in (*strides, spec.shape[-1]))
    return spec.aligned and channel_stride == 1 and not any(span % 16 for span in spans)


def fold(shape: Sequence[int], arrays: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Merges neighbouring axes wherever the strides of all `arrays` allow it. At least one axis remains."""
    extents: list[int] = []
    folded: list[list[int]] = [[] for _ in arrays]
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if extents and all(done[-1] == strides[axis] * extent for done, strides in zip(folded, arrays, strict=True)):
            extent *= extents.pop()
            folded = [done[:-1] for done in folded]
        extents.append(extent)
        folded = [[*done, strides[axis]] for done, strides in zip(folded, arrays, strict=True)]
    return (extents, folded) if extents else ([1], [[0] for _ in arrays])


def describe_axes(name: str, shape: Sequence[int], strides: Sequence[int]) -> params.Axes:
    extents, (folded,) = fold(shape, [strides])
    if len(extents) > params.MAX_AXES:
        raise ValueError(f"{name} has {len(extents)} axes that cannot be merged; the limit is {params.MAX_AXES}")
    return params.Axes(tuple(extents), tuple(folded), len(extents))
