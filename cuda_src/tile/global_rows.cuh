// The rows of one head of one sequence in global memory. All that lies outside them reads as zero.
#pragma once

#include "ptx/cp_async.cuh"
#include "tile/real.cuh"
#include "tile/swizzled.cuh"

struct GlobalRows {
  const Element* origin;
  int row_bytes;  // a 32-bit stride makes an address one instruction
  int length, channels;

  DEVICE GlobalRows from_channel(int channel) const {
    return {origin + channel, row_bytes, length, channels - channel};
  }

  DEVICE bool holds(int row, int channel) const { return u32(row) < u32(length) && channel < channels; }

  DEVICE const Element* row_at(int row) const {
    return reinterpret_cast<const Element*>(reinterpret_cast<const u8*>(origin) + i64(row) * row_bytes);
  }

  // At most 16 aligned bytes.
  template <class Values>
  DEVICE Values read(int row, int channel) const {
    return holds(row, channel) ? *reinterpret_cast<const Values*>(row_at(row) + channel) : Values{};
  }

  // The whole block starts to copy the rows from `first` on, which may be negative. Eight threads take a row of a slab,
  // and a thread's rows are a multiple of 8 apart, so they share one swizzle. Having no branch, this mixes with
  // products.
  template <int kRows, int kColumns>
  DEVICE void copy_to(SwizzledTile<Element, kRows, kColumns>& tile, int first) const {
    constexpr int kRowsAtOnce = kThreads / 8, kSlabColumns = 128 / sizeof(Element);
    static_assert(kRowsAtOnce % 8 == 0);
    const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * tile.kChunkColumns;
    Element* destination = opaque(tile.at(own_row, own_column));
    const GlobalRows source = from_channel(own_column);
    UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row + kRowsAtOnce > kRows && row + own_row >= kRows) break;
      UNROLL
      for (int column = 0; column < kColumns; column += kSlabColumns) {
        if (column + kSlabColumns > kColumns && column + own_column >= kColumns) break;
        cp_async(destination + column * kRows + row * kSlabColumns, source.row_at(first + own_row + row) + column,
                 holds(first + own_row + row, own_column + column));
      }
    }
  }
};

DEVICE void finish_own_copies() {
  cp_async_commit();
  cp_async_wait<0>();
}

// Waits until the copies of all the block's threads have landed.
DEVICE void finish_block_copies() {
  finish_own_copies();
  __syncthreads();
}
