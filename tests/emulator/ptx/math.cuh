#pragma once

#include "ptx/types.cuh"

template <class Element>
DEVICE u32 pack(float low, float high) {
  auto round = [](float value) -> u32 {
    if (value != value) return 0x7fff;
    if constexpr (kSame<Element, float16>) return __builtin_bit_cast(u16, emulator::Half(value));
    const u32 bits = __float_as_uint(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

DEVICE float widen(float16 value) { return __builtin_bit_cast(emulator::Half, value.bits); }

DEVICE u32 multiply_magnitudes(u32 pair, u32 factors) {
  auto product = [&](int shift) {
    return __uint_as_float((pair >> shift & 0x7fff) << 16) * __uint_as_float(factors >> shift << 16);
  };
  return pack<bfloat16>(product(0), product(16));
}

DEVICE float flush_denormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float fast_log2(float x) { return log2f(flush_denormal(x)); }
DEVICE float fast_reciprocal(float x) { return flush_denormal(1 / flush_denormal(x)); }

// Rounded to 12 bits, so that a kernel which needs more than the hardware promises fails here too.
DEVICE float fast_tanh(float x) { return x != x ? x : __uint_as_float((__float_as_uint(tanhf(x)) + 0x800) & ~0xfffu); }

DEVICE int warp_min(int value) {
  for (int distance = 1; distance < 32; distance *= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}
