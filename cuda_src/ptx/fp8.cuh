// The 8-bit float with four bits of exponent and three of mantissa. It has no infinity, and one NaN of each sign.
#pragma once

#include "ptx/types.cuh"

// Two of them, from one half of `four`, as two float16. This is exact.
template <int kHalf = 0>
DEVICE u32 widen_e4m3_pair(u32 four) {
  u32 wide;
#if __CUDA_ARCH__ >= 890
  u16 halves[2];  // unlike a shift, this move costs no instruction
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(halves[kHalf]));
#else
  // Moved into a float16's fields, the bits stand for 1 / 256 of the value. Only NaN carries into the exponent's top.
  const u32 spread = __byte_perm(four, 0, kHalf ? 0x3424 : 0x1404), size = (spread & 0x7f007f00) >> 1;
  const u32 bits = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(bits), "r"(0x5c005c00));
#endif
  return wide;
}
