// A matrix in shared memory, laid out as the copy engine writes it and as wgmma and ldmatrix like to read it.
#pragma once

#include "ptx/shared.cuh"

// Slabs of 128-byte rows. Inside a row, 16-byte chunks trade places by the row's number, so that a column of eight
// chunks lies in all 32 banks.
template <class T, int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static_assert(kRows % 8 == 0);
  static constexpr int kChunkColumns = 16 / sizeof(T);
  static constexpr int kSlabColumns = 128 / sizeof(T);
  static constexpr int kSlabs = (kColumns + kSlabColumns - 1) / kSlabColumns;

  T slabs[kSlabs][kRows][kSlabColumns];

  DEVICE T* at(int row, int column) {
    return &slabs[column / kSlabColumns][row][column % kSlabColumns ^ row % 8 * kChunkColumns];
  }

  // The same in bytes from the start.
  static DEVICE u32 offset_of(u32 row, u32 column) {
    return (column / kSlabColumns * kRows + row) * 128 + (column % kSlabColumns ^ row % 8 * kChunkColumns) * sizeof(T);
  }

  // The place a multiple of 8 rows below that at `address`, and `columns` to the right. These must share no bit with
  // its own column. Unlike `at`, this needs no register for each place.
  static DEVICE void* moved(u32 address, int rows, int columns) {
    return shared_pointer((address ^ columns % kSlabColumns * sizeof(T)) +
                          (columns / kSlabColumns * kRows + rows) * 128);
  }
};
