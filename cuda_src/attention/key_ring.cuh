// What the loading and the attending warps of the Hopper forward kernel both know of its keys and values.
#pragma once

#include "attention/walk.cuh"
#include "tile/pipeline.cuh"
#include "tile/swizzled.cuh"

// A tile has the same tokens of `kTileHeads` query heads that read one KV head, one head after the other. Fewer tokens
// leave less of its steps beyond a causal edge or a window.
constexpr int kTileTokens = kTileQueries / kTileHeads;
static_assert(kTileTokens % kStripRows == 0 && (kTileHeads == 1 || !kHasMask));

// A pair's ticket stands for twice the heads, or else twice the tokens. Both blocks walk the keys of all of it.
constexpr int kTicketHeads = kTileHeads * (1 + kPairsHeads),
              kTicketTokens = kClusterBlocks * kTileQueries / kTicketHeads;
using KeyWalk = Walk<false, kTicketTokens, kTileKeys>;

DEVICE Tile own_part(const Tile& whole) {
  const int block = block_in_pair();
  return kPairsHeads ? whole.with_head(whole.head + block * kTileHeads) : whole.from_row(block * kTileTokens);
}

template <int kColumns>
using KeyStages = SwizzledTile<Factor, kTileKeys, kColumns>[kStages];

constexpr int kFillingWarps = kLoadsRows ? 4 : 1;  // of one stage

struct KeyBarriers : RingBarriers<kStages> {
  Vector<bool, kFillingWarps> missed[kStages];  // whether a key that the warp was to load has no page

  DEVICE void initialize(int reading_warps) { RingBarriers::initialize(kFillingWarps, reading_warps); }

  DEVICE bool lacks_page(int stage) const {
    return kIsPaged && reinterpret_cast<const Either<kLoadsRows, u32, bool>&>(missed[stage]);
  }
};
