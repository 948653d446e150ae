// The rows of a KV cache, which is always read and written in place.
#pragma once

#include "attention/pages.cuh"
#include "attention/visibility.cuh"
#include "tile/quantized.cuh"

using CacheElement = Either<kIsQuantized, e4m3, Element>;

DEVICE CacheElement* cache_row(const Tensor& cache, Slot slot, int head) {
  return static_cast<CacheElement*>(cache.data) + head * cache.head_stride + slot.page * cache.batch_stride +
         slot.row * cache.row_stride;
}

// What the stored values of a head are to be multiplied with.
DEVICE Real scale_of(const Option& scales, int head) {
  return kIsQuantized ? real_at(scales, head * scales.head_stride) : 1;
}

// Some keys of one head of one sequence. All others, and those without a page, read as zero.
struct CachedKeys {
  int sequence, head;
  Interval keys;

  DEVICE Slot slot(const Attention& call, int key) const {
    return keys.holds(key) ? slot_of(call, sequence, key) : kNowhere;
  }
};
