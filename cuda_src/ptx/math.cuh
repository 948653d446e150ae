// Conversions, the special function unit, and a reduction.
#pragma once

#include "ptx/types.cuh"

// Two values rounded to nearest, the first in the low half.
template <class Element>
DEVICE u32 pack(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<Element, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  if constexpr (kSame<Element, float16>) {
    asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    auto round = [](float value) {
      const u32 bits = __float_as_uint(value);
      return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    pair = round(low) | round(high) << 16;
  }
#endif
  return pair;
}

DEVICE float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Of two pairs of bfloat16, rounded to nearest even, subnormals included. It takes sm_90.
DEVICE u32 multiply_magnitudes(u32 pair, u32 factors) {
  u32 products;
  asm("{.reg .b32 sizes; abs.bf16x2 sizes, %1; mul.rn.bf16x2 %0, sizes, %2;}"
      : "=r"(products)
      : "r"(pair), "r"(factors));
  return products;
}

// Results below 2^-126 become 0.
DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The relative error reaches 2^-11.
DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Of all lanes. The compiler knows that the warp agrees on it.
DEVICE int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, distance));
  return __shfl_sync(kAllLanes, value, 0);
#endif
}
