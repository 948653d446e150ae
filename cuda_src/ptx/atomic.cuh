// Additions to global memory that return nothing.
#pragma once

#include "ptx/types.cuh"

constexpr bool kHasVectorAtomics = __CUDA_ARCH__ >= 900;

DEVICE void atomic_add(float* global, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(value) : "memory");
}

// Adds each of four floats atomically. `global` lies on a multiple of 16 bytes.
DEVICE void atomic_add(float* global, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(a), "f"(b), "f"(c), "f"(d)
               : "memory");
#else
  atomicAdd(global, a);
  atomicAdd(global + 1, b);
  atomicAdd(global + 2, c);
  atomicAdd(global + 3, d);
#endif
}
