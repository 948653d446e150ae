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

DEVICE void add_at_once(float& sum, float term) { sum += term; }

template <bool kTranspose>
DEVICE void load_matrices(u32 (&matrices)[4], const void* row) {
  emulator::load_matrices(matrices, 4, row, kTranspose);
}

DEVICE void store_matrices(void* row, const u32 (&matrices)[4]) { emulator::store_matrices(row, matrices, 4, false); }

DEVICE u32 transpose_matrix(u32 pair) {
  const int row = lane_index() / 4, first_column = lane_index() % 4 * 2;
  auto from_row = [&](int source) {
    return __shfl_sync(kAllLanes, pair, source * 4 + row / 2) >> row % 2 * 16 & 0xffff;
  };
  const u32 low = from_row(first_column);
  return low | from_row(first_column + 1) << 16;
}
