// The 8-bit float with four bits of exponent and three of mantissa. It has no infinity, and one NaN of each sign.
#pragma once

#include "ptx/types.cuh"

// Two of them, from the low half of `pair`, as two float16. This is exact.
DEVICE u32 widen_e4m3_pair(u32 pair) {
  u32 wide;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(u16(pair)));
#else
  // Moved into a float16's fields, the bits stand for 1 / 256 of the value. Only NaN carries into the exponent's top.
  const u32 spread = __byte_perm(pair, 0, 0x1404), size = (spread & 0x7f007f00) >> 1;
  const u32 bits = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(bits), "r"(0x5c005c00));
#endif
  return wide;
}
