// Arrays whose element type is only known at run time.
#pragma once

#include "tile/real.cuh"

// How an array stores its values. An inline one has its only value in place of the pointer.
enum Kind { kAbsent, kInline, kInt32, kUint32, kInt64, kFloat16, kBfloat16, kFloat32, kFloat64 };

DEVICE Real inline_real(const void* data) { return Real(__longlong_as_double(reinterpret_cast<i64>(data))); }

DEVICE Real real_of_kind(const void* data, int kind, i64 offset) {
  if (kind == kFloat32) return static_cast<const float*>(data)[offset];
  if (kind == kFloat16) return widen(static_cast<const float16*>(data)[offset]);
  if (kind == kBfloat16) return widen(static_cast<const bfloat16*>(data)[offset]);
  if (kind == kFloat64) return Real(static_cast<const double*>(data)[offset]);
  return inline_real(data);
}
