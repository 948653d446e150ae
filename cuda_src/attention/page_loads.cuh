// How a loading warp brings in a tile of a KV cache. It finds the pages first, and loads when the stage is free.
#pragma once

#include "attention/kv_cache.cuh"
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

// Row by row with cp.async, for pages whose boxes would be too many, and for fp8. Eight lanes take 128 bytes of a row.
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
    const Chunks chunks(stage, goes_right_first());
    const auto* origin = static_cast<const Vector<u32, 4>*>(cache_.data) + lane_index() % 8;
    UNROLL
    for (int row = 0; row < kTileKeys; row += 4) {
      const auto* source = origin + rows_[row / 4];
      UNROLL
      for (int column = 0; column < kColumns; column += 8 * kChunk) {
        if (!is_inside<kColumns>(column)) break;
        const bool has_channels = column + 8 * kChunk <= kColumns - 8 || own_column() + column < cache_.channels;
        cp_async(chunks.at(row, column), source + column / kChunk, rows_[row / 4] != kNoRow && has_channels);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    if constexpr (kIsQuantized) widen_in_place(stage);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }

 private:
  static constexpr int kChunk = 16 / sizeof(CacheElement);
  static constexpr u32 kNoRow = ~0u;

  // This lane's chunks of a stage, in every fourth row. With `right`, the ones next to them.
  struct Chunks {
    Element* firsts[2];  // of the two swizzles that its rows alternate between

    template <class Stage>
    DEVICE Chunks(Stage& stage, bool right) {
      const int row = lane_index() / 8, column = own_column() % (stage.kSlabs * 64) + 8 * right;
      firsts[0] = opaque(stage.at(row, column)), firsts[1] = opaque(stage.at(row + 4, column));
    }

    DEVICE Vector<u32, 4>* at(int row, int column) const {
      return reinterpret_cast<Vector<u32, 4>*>(firsts[row / 4 % 2] + column * kTileKeys + row / 8 * 8 * 64);
    }
  };

  static DEVICE int own_column() { return lane_index() % 8 * kChunk; }

  template <int kColumns>
  static DEVICE bool is_inside(int column) {
    return !kIsQuantized || column + 8 * kChunk <= kColumns || column + own_column() < kColumns;
  }

  // A chunk of fp8 widens into two, and lands in one of them. The lanes of two slabs differ in which, to use all banks.
  static DEVICE bool goes_right_first() { return kIsQuantized && lane_index() % 8 >= 4; }

  template <int kColumns>
  static DEVICE void widen_in_place(SwizzledTile<Element, kTileKeys, kColumns>& stage) {
    const bool right = goes_right_first();
    const Chunks landed(stage, right), beside(stage, !right);
    NO_UNROLL
    for (int column = 0; column < kColumns && is_inside<kColumns>(column); column += 8 * kChunk) {
      NO_UNROLL
      for (int group = 0; group < kTileKeys / 16; ++group) {
        const int offset = group * 16 * 8;  // in chunks
        Vector<u32, 4> bytes[4];
        UNROLL
        for (int turn = 0; turn < 4; ++turn) bytes[turn] = landed.at(4 * turn, column)[offset];
        UNROLL
        for (int turn = 0; turn < 4; ++turn) {
          const Vector<u32, 4>& words = bytes[turn];
          landed.at(4 * turn, column)[offset] = widen_eight(right ? words[2] : words[0], right ? words[3] : words[1]);
          beside.at(4 * turn, column)[offset] = widen_eight(right ? words[0] : words[2], right ? words[1] : words[3]);
        }
      }
    }
  }

  const Tensor& cache_;
  u32 rows_[kTileKeys / 4];  // in chunks of 16 bytes from the start of the cache
};

using PageLoad = Either<kLoadsRows, PageRows, PageBox>;
