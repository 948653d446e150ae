// Loads a tile of a KV cache through a tensor map, in boxes of `kBoxKeys` keys that never straddle two pages.
#pragma once

#include "attention/pages.cuh"
#include "tile/tensor_rows.cuh"

// Each of the first lanes of a warp takes a box. One that is before the window or has no page arrives as zeros.
class PageBox {
 public:
  DEVICE PageBox(const Attention& call, const CachedKeys& cached, int first_key) {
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
