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
  DEVICE PageRows(const Attention& call, const Tensor& cache, const CachedKeys& cached, int first_key)
      : channels_(cache.channels) {
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const Slot slot = cached.slot(call, first_key + 32 * turn + lane_index());
      rows_[turn] = slot.exists(call) ? reinterpret_cast<u64>(cache_row<Element>(cache, slot, cached.head)) : 0;
    }
  }

  template <int kColumns>
  DEVICE void load(SwizzledTile<Element, kTileKeys, kColumns>& stage, const RowMap&, Barrier& barrier) const {
    const int own_row = lane_index() / 8, own_column = lane_index() % 8 * 8;
    Element* const places[2] = {opaque(stage.at(own_row, own_column)), opaque(stage.at(own_row + 4, own_column))};
    UNROLL
    for (int row = 0; row < kTileKeys; row += 4) {
      const u64 address = __shfl_sync(kAllLanes, rows_[row / 32], row % 32 + own_row);
      UNROLL
      for (int column = 0; column < kColumns; column += 64) {
        cp_async(places[row / 4 % 2] + column * kTileKeys + row / 8 * 8 * 64,
                 reinterpret_cast<const Element*>(address) + own_column + column,
                 address != 0 && own_column + column < channels_);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

 private:
  static constexpr int kTurns = (kTileKeys + 31) / 32;

  u64 rows_[kTurns];
  int channels_;
};

// A box fills whole rounds of the swizzle.
constexpr bool kLoadsRows = kBoxKeys % 8 != 0;
using PageLoad = Either<kLoadsRows, PageRows, PageBox>;
