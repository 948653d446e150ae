// How a loading warp brings in a tile of a KV cache. It finds the pages first, and loads when the stage is free.
#pragma once

#include "attention/pages.cuh"
#include "ptx/cp_async.cuh"
#include "tile/tensor_rows.cuh"

// Through a tensor map, in boxes of `kBoxKeys` keys that never straddle two pages. Each of the first lanes takes a box.
// One that is before the window or has no page arrives as zeros.
class PageBox {
 public:
  DEVICE PageBox(const Attention& call, const Tensor&, const CachedKeys& cached, int first_key) {
    const int key = first_key + lane_index() * kBoxKeys;
    const bool wanted = lane_index() < kTileKeys / kBoxKeys && cached.keys.meets({key, key + kBoxKeys});
    const Slot slot = wanted ? slot_of(call, cached.sequence, key) : kNowhere;
    rows_ = {0, cached.head, 0, 0};
    if (slot.exists(call)) rows_ = {int(slot.page), cached.head, slot.row, cached.keys.stop - key};
  }

  template <class Stage>
  DEVICE void load(Stage& stage, const RowMap& map, Barrier& barrier) const {
    if (lane_index() == 0) barrier.arrive_and_expect(sizeof(Stage));
    if (lane_index() < kTileKeys / kBoxKeys) rows_.load_box<kBoxKeys>(stage, lane_index() * kBoxKeys, map, 0, barrier);
    __syncwarp();
  }

 private:
  TensorRows rows_;
};

// Row by row with cp.async, for pages whose boxes would be too many. Eight lanes take a row of a slab.
class PageRows {
 public:
  // Every lane gets all its rows now, so that only the copies are left to do once the stage is free.
  DEVICE PageRows(const Attention& call, const Tensor& cache, const CachedKeys& cached, int first_key) : cache_(cache) {
    constexpr int kTurns = (kTileKeys + 31) / 32;
    Slot slots[kTurns];
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn) slots[turn] = cached.slot(call, first_key + 32 * turn + lane_index());
    __syncwarp();  // all the table's entries are asked for before any is waited for
    UNROLL
    for (int row = 0; row < kTileKeys; row += 4) {
      const Slot slot = slots[row / 32];
      const u32 offset = u32(cached.head) * u32(cache.head_stride / kChunk) +
                         u32(slot.page) * u32(cache.batch_stride / kChunk) + slot.row * u32(cache.row_stride / kChunk);
      rows_[row / 4] = __shfl_sync(kAllLanes, slot.exists(call) ? offset : kNoRow, row % 32 + lane_index() / 8);
    }
  }

  template <int kColumns>
  DEVICE void load(SwizzledTile<Element, kTileKeys, kColumns>& stage, const RowMap&, Barrier& barrier) const {
    const int own_row = lane_index() / 8, own_column = lane_index() % 8 * kChunk;
    Element* const places[2] = {opaque(stage.at(own_row, own_column)), opaque(stage.at(own_row + 4, own_column))};
    const auto* origin = static_cast<const Vector<Element, kChunk>*>(cache_.data) + lane_index() % 8;
    UNROLL
    for (int row = 0; row < kTileKeys; row += 4) {
      const auto* source = origin + rows_[row / 4];
      UNROLL
      for (int column = 0; column < kColumns; column += 64) {
        cp_async(places[row / 4 % 2] + column * kTileKeys + row / 8 * 8 * 64, source + column / kChunk,
                 rows_[row / 4] != kNoRow && (column + 64 <= kColumns - 8 || own_column + column < cache_.channels));
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

 private:
  static constexpr int kChunk = 8;
  static constexpr u32 kNoRow = ~0u;

  const Tensor& cache_;
  u32 rows_[kTileKeys / 4];  // in chunks of 16 bytes from the start of the cache
};

// A box fills whole rounds of the swizzle.
constexpr bool kLoadsRows = kBoxKeys % 8 != 0;
using PageLoad = Either<kLoadsRows, PageRows, PageBox>;
