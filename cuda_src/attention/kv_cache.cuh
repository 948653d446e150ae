// What a KV cache's elements are, and what they stand for.
#pragma once

#include "attention/pages.cuh"
#include "tile/e4m3.cuh"

using CacheElement = Either<kIsQuantized, e4m3, Element>;

// What the stored values of a head are to be multiplied with. A plain number does not wait for the head.
DEVICE Real scale_of(const Option& scales, int head) {
  if constexpr (!kIsQuantized) return 1;
  return scales.kind == kInline ? inline_real(scales.data) : real_at(scales, head * scales.head_stride);
}
