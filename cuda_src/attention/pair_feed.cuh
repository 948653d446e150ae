// How a pair of blocks that read the same fp8 keys shares their widening: each takes half of the channels, and has the
// copy engine send them to the other.
#pragma once

#include "attention/fp8_feeds.cuh"

static_assert(!kIsPaired || (kIsQuantized && !kLandsBoxes && kLoaders == 2 && kLandedSteps == 1));
static_assert(!kIsPaired || (kTileKeys == 64 && kRowPieces<kHeadSize> == 2 * kRowPieces<kHalfChannels>));
static_assert(!kIsPaired || kValueSize > kHalfChannels);

// To its base class, the ring is a row of half stages, of which it fills every other one.
class PairFeed : public Fp8RowFeed<kHalfChannels, 0> {
  using Half = SwizzledTile<Factor, kTileKeys, kHalfChannels>;

 public:
  DEVICE PairFeed(const LoadingWarp& warp, CacheAccess cache, KeyStages<kHeadSize>& stages)
      : Fp8RowFeed(warp, cache, reinterpret_cast<Half*>(stages) + block_in_pair()) {}

  template <int kLater>
  DEVICE void fill(int stage) const {
    Fp8RowFeed::fill<kLater>(2 * stage);
  }

  // One lane sends the warp's rows, and expects as many from the other block.
  DEVICE void hand_over(int stage, Barrier& filled) const {
    filled.arrive_and_expect(sizeof(Half) / kFillingWarps);
    UNROLL
    for (auto& slab : stages_[2 * stage].slabs)
      bulk_copy_to_block(block_in_pair() ^ 1, slab[warp_.index * kRunKeys], kRunKeys * sizeof(slab[0]), filled);
  }
};
