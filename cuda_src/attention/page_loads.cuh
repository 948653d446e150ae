// How a loading warp brings in a tile of a KV cache. It finds the pages first, and loads when the stage is free.
#pragma once

#include "attention/kv_cache.cuh"
#include "attention/walk.cuh"
#include "ptx/cp_async.cuh"
#include "tile/tensor_rows.cuh"

// A row of fp8 lands as it is, in the first half of its row of the stage.
template <int kColumns>
DEVICE auto& landing_of(SwizzledTile<Factor, kTileKeys, kColumns>& stage) {
  return reinterpret_cast<SwizzledTile<Factor, kTileKeys, kColumns * sizeof(CacheElement) / 2>&>(stage);
}

// Which of eight rows a quad copies. Those of two neighbours are 4 apart, which puts them into different banks.
DEVICE int row_of_quad() { return lane_index() / 8 + lane_index() / 4 % 2 * 4; }

constexpr int kBoxes = kTileKeys / kBoxKeys;  // of a step

// This lane's entries of the page table: that of one box among those of several steps, or those of one row in 32 of a
// single step. They are best asked for ahead, since the answer queues behind all copies that were asked for before.
class PageEntries {
 public:
  static constexpr int kCount = kLoadsRows ? (kTileKeys + 31) / 32 : 1, kStepLanes = kLoadsRows ? 32 : kBoxes;

  // Takes one step at least.
  template <class KeyWalk>
  DEVICE PageEntries(const Attention& call, const CachedKeys& cached, KeyWalk& walk) {
    NO_UNROLL
    do {
      const int first_key = next_or_outside(walk).first_column;
      if (lane_index() / kStepLanes == steps_) first_key_ = first_key;
    } while (++steps_ < 32 / kStepLanes && walk.more());
    UNROLL
    for (int entry = 0; entry < kCount; ++entry)
      pages_[entry] = (is_wanted(cached, entry) ? slot_of(call, cached.sequence, key(entry)) : kNowhere).page;
  }

  DEVICE int steps() const { return steps_; }
  DEVICE int key(int entry) const { return first_key_ + row(entry); }
  DEVICE Slot slot(const Attention& call, int entry) const { return {pages_[entry], row_in_page(call, key(entry))}; }

  // A bit for each lane.
  DEVICE u32 lacking(const Attention& call, const CachedKeys& cached) const {
    bool lacks = false;
    UNROLL
    for (int entry = 0; entry < kCount; ++entry) lacks |= is_wanted(cached, entry) & !slot(call, entry).exists(call);
    return __ballot_sync(kAllLanes, lacks);
  }

  static DEVICE u32 lanes_of(int step) { return kAllLanes >> (32 - kStepLanes) << step * kStepLanes; }

  static DEVICE int row(int entry) {
    return kLoadsRows ? 32 * entry + lane_index() % 4 * 8 + row_of_quad() : lane_index() % kBoxes * kBoxKeys;
  }

 private:
  DEVICE bool is_wanted(const CachedKeys& cached, int entry) const {
    return row(entry) < kTileKeys && cached.keys.meets({key(entry), key(entry) + kBoxKeys});
  }

  int steps_ = 0, first_key_ = kLargestOffset;
  PageNumber pages_[kCount];
};

// Through a tensor map, in boxes of `kBoxKeys` keys that never straddle two pages. Each lane takes a box.
// One that is before the window or has no page arrives as zeros.
class PageBox {
 public:
  static constexpr int kArrivals = 1;

  DEVICE PageBox(const Attention& call, const Tensor&, const CachedKeys& cached, const PageEntries& entries) {
    const Slot slot = entries.slot(call, 0);
    rows_ = {0, cached.head, 0, 0};
    if (slot.exists(call)) rows_ = {int(slot.page), cached.head, slot.row, cached.keys.stop - entries.key(0)};
  }

  template <class Landing>
  DEVICE void load(Landing& landing, const RowMap& map, Barrier& barrier, int step) const {
    if (lane_index() == 0) barrier.arrive_and_expect(sizeof(Landing));
    if (lane_index() / kBoxes == step) rows_.load_box<kBoxKeys>(landing, PageEntries::row(0), map, 0, barrier);
    __syncwarp();
  }

 private:
  TensorRows rows_;
};

// Row by row with cp.async, for pages that are smaller than any box. A quad takes a row, and each of its lanes finds
// one in four of their rows for all. The warp does not wait for the copies.
class PageRows {
 public:
  static constexpr int kArrivals = 32 + 1;  // the last publishes what the first lane stored before

  DEVICE PageRows(const Attention& call, const Tensor& cache, const CachedKeys& cached, const PageEntries& entries)
      : cache_(cache) {
    UNROLL
    for (int entry = 0; entry < entries.kCount; ++entry) {
      const Slot slot = entries.slot(call, entry);
      const u32 offset = u32(cached.head) * in_chunks(cache.head_stride) +
                         u32(slot.page) * in_chunks(cache.batch_stride) + slot.row * in_chunks(cache.row_stride);
      rows_[entry] = slot.exists(call) ? offset : kNoRow;
    }
  }

  template <int kColumns>
  DEVICE void load(SwizzledTile<Factor, kTileKeys, kColumns>& landing, const RowMap&, Barrier& barrier, int) const {
    const int own_chunk = lane_index() % 4;
    const u32 own = shared_address(opaque(landing.at(row_of_quad(), 8 * own_chunk)));
    const auto* origin = opaque_global(static_cast<const Vector<u32, 4>*>(cache_.data) + own_chunk);
    UNROLL
    for (int row = 0; row < kTileKeys; row += 8) {
      const u32 offset = __shfl_sync(kAllLanes, rows_[row / 32], row % 32 / 8, 4);
      UNROLL
      for (int chunk = 0; chunk < kColumns / 8; chunk += 4) {
        const bool has_channels = 8 * (chunk + 4) < kColumns || (own_chunk + chunk) * kChunk < cache_.channels;
        cp_async(landing.moved(own, row, 8 * chunk), origin + offset + chunk, offset != kNoRow && has_channels);
      }
    }
    barrier.arrive_after_cp_async();
    if (lane_index() == 0) barrier.arrive();
  }

 private:
  static constexpr int kChunk = 16 / sizeof(CacheElement);
  static constexpr u32 kNoRow = ~0u;

  static DEVICE u32 in_chunks(i64 stride) { return u64(stride) / kChunk; }

  const Tensor& cache_;
  u32 rows_[PageEntries::kCount];  // in chunks of 16 bytes from the start of the cache
};

using PageLoad = Either<kLoadsRows, PageRows, PageBox>;
