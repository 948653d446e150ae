// The rows of one head of one sequence in global memory. All that lies outside them reads as zero.
#pragma once

#include "ptx/cp_async.cuh"
#include "tile/real.cuh"
#include "tile/swizzled.cuh"

struct GlobalRows {
  const Element* origin;
  i64 stride;
  int length, channels;

  DEVICE GlobalRows from_channel(int channel) const { return {origin + channel, stride, length, channels - channel}; }

  DEVICE bool holds(int row, int channel) const { return u32(row) < u32(length) && channel < channels; }

  // At most 16 aligned bytes.
  template <class Values>
  DEVICE Values read(int row, int channel) const {
    return holds(row, channel) ? *reinterpret_cast<const Values*>(origin + row * stride + channel) : Values{};
  }

  // The whole block starts to copy the rows from `first` on, which may be negative.
  template <int kRows, int kColumns>
  DEVICE void copy_to(SwizzledTile<Element, kRows, kColumns>& tile, int first) const {
    if (first >= 0 && first + kRows <= length && kColumns <= channels) {
      copy<true>(tile, first);
    } else {
      copy<false>(tile, first);
    }
  }

 private:
  // Eight threads take a row of a slab. A thread's rows are a multiple of 8 apart, so they share one swizzle.
  template <bool kInside, int kRows, int kColumns>
  DEVICE void copy(SwizzledTile<Element, kRows, kColumns>& tile, int first) const {
    constexpr int kRowsAtOnce = kThreads / 8, kSlabColumns = 128 / sizeof(Element);
    static_assert(kRowsAtOnce % 8 == 0);
    const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * tile.kChunkColumns;
    Element* destination = tile.at(own_row, own_column);
    const Element* source = origin + (first + own_row) * stride + own_column;
    UNROLL
    for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * stride) {
      if (row + kRowsAtOnce > kRows && row + own_row >= kRows) break;
      UNROLL
      for (int column = 0; column < kColumns; column += kSlabColumns) {
        if (column + kSlabColumns > kColumns && column + own_column >= kColumns) break;
        cp_async(destination + column * kRows + row * kSlabColumns, source + column,
                 kInside || holds(first + own_row + row, own_column + column));
      }
    }
  }
};

// Waits until the copies of all the block's threads have landed.
DEVICE void finish_block_copies() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}
