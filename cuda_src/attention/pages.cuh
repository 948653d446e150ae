// Which page of a KV cache holds a key. A dense cache has one page for each sequence.
#pragma once

#include "attention/visibility.cuh"

// A key's place. The page number is the caller's, so nothing may be touched there unless it `exists`.
struct Slot {
  PageNumber page;
  int row;

  DEVICE bool exists(const Attention& call) const {
    return Either<sizeof(page) == 8, u64, u32>(page) < u32(call.pages);
  }
};

constexpr Slot kNowhere = {-1, 0};

DEVICE const PageNumber* pages_of(const Attention& call, int sequence) {
  return static_cast<const PageNumber*>(call.block_table.data) + sequence * call.block_table.batch_strides[0];
}

DEVICE PageNumber page_at(const Attention& call, int sequence, u32 entry) {
  return pages_of(call, sequence)[entry * call.block_table.key_stride];
}

DEVICE int row_in_page(const Attention& call, int key) {
  return kIsPaged ? key - divided(key, call.by_page_size) * call.page_size : key;
}

// The key lies inside the capacity. Nothing here waits for the table's answer.
DEVICE Slot slot_of(const Attention& call, int sequence, int key) {
  return {kIsPaged ? page_at(call, sequence, divided(key, call.by_page_size)) : sequence, row_in_page(call, key)};
}

template <class Stored>
DEVICE Stored* cache_row(const Tensor& cache, Slot slot, int head) {
  return static_cast<Stored*>(cache.data) + head * cache.head_stride + slot.page * cache.batch_stride +
         slot.row * cache.row_stride;
}

// Some keys of one head of one sequence. All others, and those without a page, read as zero.
struct CachedKeys {
  int sequence, head;
  Interval keys;

  DEVICE Slot slot(const Attention& call, int key) const {
    return keys.holds(key) ? slot_of(call, sequence, key) : kNowhere;
  }
};

// All keys that the sequence of a tile of queries may see. Pages wholly before its window may hold NaN.
DEVICE CachedKeys cached_keys(const Attention& call, const Tile& tile) {
  const Interval keys = {columns_in_window<false>(call, tile.sequence, 0).start, tile.sequence.keys.length};
  return {tile.sequence.index, kv_head_of(call, tile.head), keys};
}

// Whether any of those keys has no page. The whole warp looks together.
DEVICE bool lacks_pages(const Attention& call, const Tile& tile) {
  const CachedKeys cached = cached_keys(call, tile);
  if (cached.keys.start >= cached.keys.stop) return false;
  const int first = divided(cached.keys.start, call.by_page_size),
            last = divided(cached.keys.stop - 1, call.by_page_size);
  bool lacks = false;
  _Pragma("unroll 4") for (int entry = first + lane_index(); entry <= last; entry += 32) {
    lacks |= !Slot{page_at(call, cached.sequence, entry), 0}.exists(call);
  }
  return __any_sync(kAllLanes, lacks);
}
