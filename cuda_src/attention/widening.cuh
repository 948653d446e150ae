// An fp8 cache is multiplied in float16, to which one instruction widens a pair of values. This brings both sides
// there.
#pragma once

#include "attention/kv_cache.cuh"
#include "ptx/shared.cuh"
#include "tile/swizzled.cuh"

// A power of two brings a row of Q into float16's range, which also takes on the sign of the keys' scale.
// The result is the factor that is left for the scores.
// A quad takes the row. When all have read, each lane calls put(channel, pairs) for eight channels at a time.
template <class T, int kRows, class Put>
DEVICE float convert_query(SwizzledTile<T, kRows, kHeadSize>& queries, int row, float key_scale, Put put) {
  constexpr int kChunks = ceil_div(kHeadSize, 32);
  auto channel_of = [](int chunk) { return 32 * chunk + lane_index() % 4 * 8; };
  Vector<u32, 4> chunks[kChunks];
  u32 top = 0;  // with the sign shifted out, sizes compare as their bits do
  UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    chunks[chunk] = *reinterpret_cast<Vector<u32, 4>*>(queries.at(row, min(channel_of(chunk), kHeadSize - 8)));
    UNROLL
    for (const u32 pair : chunks[chunk].values) top = max(top, max(pair << 1, pair << 17));
  }
  UNROLL
  for (int distance = 1; distance < 4; distance *= 2) top = max(top, __shfl_xor_sync(kAllLanes, top, distance));
  const int excess = clamp(int(__float_as_uint(widen(T{u16(top >> 17)})) >> 23) - 127 - 14, -112, 113);
  const float power = __uint_as_float((127 - excess) << 23 | (key_scale < 0) << 31);
  auto scaled = [&](u16 bits) { return widen(T{bits}) * power; };
  __syncwarp();
  UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    UNROLL
    for (u32& pair : chunks[chunk].values) pair = pack<float16>(scaled(pair), scaled(pair >> 16));
    if (channel_of(chunk) < kHeadSize) put(channel_of(chunk), chunks[chunk]);
  }
  return magnitude(key_scale) * __uint_as_float((127 + excess) << 23);
}

// Widens a tile whose rows hold fp8 in their first halves. A warp takes four of every eight rows, eight lanes to a row,
// with `kLoads` in flight. A second warp takes the other four, or else a second pass does.
template <int kWarps, int kLoads, int kRows, int kColumns>
DEVICE void widen_in_place(SwizzledTile<float16, kRows, kColumns>& stage, u32 warp) {
  constexpr int kSlabs = (kColumns + 63) / 64, kTurns = kRows / 8;
  // The last slab comes first, so that no bytes are overwritten before they are read.
  auto slab_of = [](int item) { return kSlabs - 1 - item / kTurns; };
  auto offset = [](int item, int slab) { return (slab * kRows + item % kTurns * 8) * 64; };
  NO_UNROLL
  for (u32 half = warp; half < warp + 2 / kWarps; ++half) {
    // The two rows of half a warp are 4 apart, which puts their halves of a slab into different banks.
    const u32 row = half % 2 * 2 + lane_index() / 16 + lane_index() / 8 % 2 * 4, chunk = lane_index() % 8;
    float16* const narrow[2] = {opaque(stage.at(row, 4 * chunk)), opaque(stage.at(row, 32 + 4 * chunk))};
    float16* const wide = opaque(stage.at(row, 8 * chunk));
    UNROLL
    for (int first = 0; first < kSlabs * kTurns; first += kLoads) {
      Vector<u32, 2> bytes[kLoads];
      UNROLL
      for (int item = first; item < min(first + kLoads, kSlabs * kTurns); ++item) {
        const int slab = slab_of(item);
        bytes[item - first] = *reinterpret_cast<Vector<u32, 2>*>(narrow[slab % 2] + offset(item, slab / 2));
      }
      __syncwarp();
      UNROLL
      for (int item = first; item < min(first + kLoads, kSlabs * kTurns); ++item) {
        const Vector<u32, 2> eight = bytes[item - first];
        *reinterpret_cast<Vector<u32, 4>*>(wide + offset(item, slab_of(item))) = widen_eight(eight[0], eight[1]);
      }
    }
  }
}
