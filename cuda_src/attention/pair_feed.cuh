// How a pair of blocks that read the same fp8 keys shares their widening: each takes one of a step's two turns, and has
// the copy engine send it to the other.
#pragma once

#include "attention/fp8_feeds.cuh"

static_assert(!kIsPaired || (kIsQuantized && !kLandsBoxes && kLoaders == 2 && kTileKeys == 2 * kTurnKeys));

// The first row of this block's turn. Its warps count that turn as their first.
DEVICE int first_own_key() { return block_in_pair() * kTurnKeys; }

class PairFeed : public Fp8RowFeed<kHeadSize, 0, 1> {
 public:
  using Fp8RowFeed::Fp8RowFeed;

  // One lane sends the warp's rows, and expects as many from the other block.
  DEVICE void hand_over(int stage, Barrier& filled) const {
    constexpr int kWarpKeys = kTurnKeys / kFillingWarps;
    filled.arrive_and_expect(sizeof(stages_[0]) / (2 * kFillingWarps));
    UNROLL
    for (auto& slab : stages_[stage].slabs) {
      bulk_copy_to_block(block_in_pair() ^ 1, slab[first_own_key() + warp_.index * kWarpKeys],
                         kWarpKeys * sizeof(slab[0]), filled);
    }
  }
};
