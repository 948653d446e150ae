// An fp8 cache is multiplied in float16, to which one instruction widens a pair of values. This brings both sides
// there.
#pragma once

#include "attention/kv_cache.cuh"

// A power of two brings a row of Q into float16's range, which also takes on the sign of the keys' scale.
// The result is the factor that is left for the scores.
// A quad holds the row, and `pair_at(index)` is each lane's reference to two of its channels.
template <class T, int kPairs, class PairAt>
DEVICE float convert_query(float key_scale, PairAt pair_at) {
  // Read as signed integers, the largest is the largest positive value, and as unsigned ones the largest negative.
  u32 positive = 0, negative = 0;
  UNROLL
  for (int index = 0; index < kPairs; ++index)
    positive = __vmaxs2(positive, pair_at(index)), negative = __vmaxu2(negative, pair_at(index));
  u32 top = max(max(positive << 1, positive << 17), max(negative << 1, negative << 17));  // without the sign
  UNROLL
  for (int distance = 1; distance < 4; distance *= 2) top = max(top, __shfl_xor_sync(kAllLanes, top, distance));
  const int excess = clamp(int(__float_as_uint(widen(T{u16(top >> 17)})) >> 23) - 127 - 14, -112, 113);
  const float power = __uint_as_float((127 - excess) << 23 | (key_scale < 0) << 31);
  auto scaled = [&](u16 bits) { return widen(T{bits}) * power; };
  UNROLL
  for (int index = 0; index < kPairs; ++index) {
    u32& pair = pair_at(index);
    pair = pack<float16>(scaled(pair), scaled(pair >> 16));
  }
  return magnitude(key_scale) * __uint_as_float((127 + excess) << 23);
}
