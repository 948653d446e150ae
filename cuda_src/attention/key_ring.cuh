// What the loading and the attending warps of the Hopper forward kernel both know of its keys and values.
#pragma once

#include "attention/walk.cuh"
#include "tile/pipeline.cuh"
#include "tile/swizzled.cuh"

// A tile has the same tokens of `kTileHeads` query heads that read one KV head, one head after the other. Fewer tokens
// leave less of its steps beyond a causal edge or a window.
constexpr int kTileTokens = kTileQueries / kTileHeads;
static_assert(kTileTokens % kStripRows == 0 && (kTileHeads == 1 || !kHasMask));

using KeyWalk = Walk<false, kTileTokens, kTileKeys>;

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
