#pragma once

#include "ptx/shared.cuh"

template <class Element>
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kSame<Element, float>) {
    emulator::mma_tf32(d, a, b0, b1);
  } else {
    emulator::mma(kSame<Element, bfloat16>, d, a, b0, b1);
  }
}

template <bool kTranspose>
DEVICE void load_matrices(u32 (&matrices)[4], const void* row) {
  emulator::load_matrices(matrices, 4, row, kTranspose);
}

DEVICE void store_matrices(void* row, const u32 (&matrices)[4]) { emulator::store_matrices(row, matrices, 4, false); }
