// Arrays of any rank and strides, for the kernels that run beside attention.
#pragma once

#include "generated/variant.cuh"

// Where the index'th element lies, counting in row-major order.
DEVICE i64 offset_in(const Axes& axes, u64 index) {
  i64 offset = 0;
  NO_UNROLL
  for (int axis = axes.rank - 1; axis > 0; --axis) {
    offset += i64(index % axes.extents[axis]) * axes.strides[axis];
    index /= axes.extents[axis];
  }
  return offset + i64(index) * axes.strides[0];
}
