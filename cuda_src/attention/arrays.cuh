// Reading the arrays that cuflash/_gpu/params.py describes.
#pragma once

#include "attention/kinds.cuh"

DEVICE bool given(const Option& option) { return option.kind != kAbsent; }

// A real division takes some twenty instructions, and waits for the unit that the exponentials keep busy.
DEVICE int divided(u32 value, Divisor by) { return u64(value) * by.multiplier >> by.shift; }

DEVICE Element* row_pointer(const Tensor& tensor, int batch, int head, int row) {
  return static_cast<Element*>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

// Broadcasting may keep several batch axes apart, so the flat batch index is taken to pieces again.
DEVICE i64 offset_in(const Option& option, const Attention& call, int batch, int head = 0, int query = 0) {
  i64 offset = head * option.head_stride + query * option.query_stride;
  UNROLL
  for (int axis = kBatchAxes - 1; axis > 0; --axis) {
    offset += batch % call.batch_extents[axis] * option.batch_strides[axis];
    batch /= call.batch_extents[axis];
  }
  return offset + batch * option.batch_strides[0];
}

template <class T>
DEVICE T& element_at(const Option& option, i64 offset) {
  return static_cast<T*>(option.data)[offset];
}

DEVICE i64 integer_at(const Option& option, i64 offset) {
  if (option.kind == kInline) return reinterpret_cast<i64>(option.data);
  if (option.kind == kInt64) return element_at<i64>(option, offset);
  const int word = element_at<int>(option, offset);
  return option.kind == kUint32 ? i64(u32(word)) : word;
}

// The host never sees these values, so this is what keeps the kernels inside the arrays.
DEVICE int clamped_at(const Option& option, i64 offset, int low, int high) {
  return int(clamp<i64>(integer_at(option, offset), low, high));
}

DEVICE Real real_at(const Option& option, i64 offset) { return real_of_kind(option.data, option.kind, offset); }

DEVICE const auto& factors(const Attention& call) {
  if constexpr (kSame<Real, float>) {
    return call.float_factors;
  } else {
    return call.double_factors;
  }
}
