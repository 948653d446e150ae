// fp8 values with four bits of exponent and three of mantissa, to and from wider types.
#pragma once

#include "ptx/fp8.cuh"
#include "tile/real.cuh"

struct e4m3 {
  u8 bits;
};

DEVICE float widen(e4m3 value) { return widen(float16{u16(widen_e4m3_pair(value.bits))}); }

// Eight of them as float16. This is exact.
DEVICE Vector<u32, 4> widen_eight(u32 first, u32 second) {
  return {{widen_e4m3_pair(first), widen_e4m3_pair<1>(first), widen_e4m3_pair(second), widen_e4m3_pair<1>(second)}};
}

// Rounds to nearest even, and saturates.
DEVICE e4m3 quantize(Real value) {
  if (value != value) return {0x7f};
  const Real size = magnitude(value) < 448 ? magnitude(value) : Real(448);
  // Rounding to float may carry into the next exponent, which the result then has too.
  const int exponent = max(int(__float_as_uint(float(size)) >> 23) - 127, -6);
  const int eighths = int(rint(size * __uint_as_float((127 + 3 - exponent) << 23)));
  return {u8((__float_as_uint(float(value)) >> 24 & 0x80) | ((exponent + 6) * 8 + eighths))};
}
