#pragma once

#include "ptx/types.cuh"

template <int kHalf = 0>
DEVICE u32 widen_e4m3_pair(u32 four) {
  const u32 pair = four >> 16 * kHalf;
  auto widen_one = [](u32 bits) -> u32 {
    const int exponent = bits >> 3 & 15, mantissa = bits & 7;
    if (exponent == 15 && mantissa == 7) return 0x7fff;
    const float size = exponent ? (8 + mantissa) * float(1 << exponent) / 1024 : mantissa / 512.f;
    return __builtin_bit_cast(u16, emulator::Half(bits & 128 ? -size : size));
  };
  return widen_one(pair & 255) | widen_one(pair >> 8 & 255) << 16;
}
