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
