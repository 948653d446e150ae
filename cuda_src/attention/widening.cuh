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

// The same with a shortcut for the usual rows, on Hopper. float16 needs only the sign. A bfloat16 that is multiplied
// by 2^-106 has, three bits lower, the fields of a float16 that is 64 times its value. That serves a row whose largest
// value lies in [2^-7, 2^10), and errs by at most 2^-21 of it. No row's bits depend on the others.
template <class T, int kPairs, class PairAt>
DEVICE float convert_query_quickly(float key_scale, PairAt pair_at) {
  constexpr u32 kSigns = 0x80008000, kFactors = (127 - 106) * 0x00800080;
  if constexpr (kSame<T, float16>) {
    if (__builtin_expect(key_scale >= 0, true)) return key_scale;
    UNROLL
    for (int index = 0; index < kPairs; ++index) pair_at(index) ^= kSigns;
    return -key_scale;
  } else {
    u32 converted[kPairs], top = 0;
    UNROLL
    for (int index = 0; index < kPairs; ++index) {
      const u32 sizes = multiply_magnitudes(pair_at(index), kFactors);
      top = __vmaxu2(top, sizes);
      converted[index] = sizes * 8 | (pair_at(index) & kSigns);
    }
    float scale = key_scale / 64;
    u32 exponent = max(top >> 16, top & 0xffff) >> 7;
    auto serves = [&] { return exponent >= 14 && exponent <= 30 && key_scale >= 0; };
    if (__builtin_expect(!__all_sync(kAllLanes, serves()), false)) {
      UNROLL
      for (int distance = 1; distance < 4; distance *= 2)
        exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, distance));
      const float careful_scale = convert_query<T, kPairs>(key_scale, pair_at);
      UNROLL
      for (int index = 0; index < kPairs; ++index) converted[index] = serves() ? converted[index] : pair_at(index);
      scale = serves() ? scale : careful_scale;
    }
    UNROLL
    for (int index = 0; index < kPairs; ++index) pair_at(index) = converted[index];
    return scale;
  }
}
