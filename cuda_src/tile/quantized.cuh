// One warp's products with a tile of fp8 values.
//
// The bytes are widened to float16 in registers. They are never transposed: the channels change places instead.
#pragma once

#include "tile/e4m3.cuh"
#include "tile/warp.cuh"

// Where a left factor of `add_quantized_dot_products` must hold a channel.
DEVICE int place_of_channel(int channel) {
  return channel / 16 * 16 + channel % 16 / 4 * 2 + (channel & 2) * 4 + channel % 2;
}

// The channel that `add_quantized_rows` sums in a slot.
DEVICE int channel_of_slot(int slot) { return slot / 4 * 16 + lane_index() % 4 * 4 + slot % 2 * 2 + slot / 2 % 2; }

// Calls visit(row, column, first, second) for each block of 16 x 16 bytes, with this lane's words of its two halves.
template <bool kTranspose, int kWidth, int kRows, int kColumns, class Visit>
DEVICE void for_each_block(SwizzledTile<e4m3, kRows, kColumns>& tile, int first_column, Visit visit) {
  UNROLL
  for (int column = 0; column < kWidth; column += 32) {
    const int own_column = min(first_column + column + lane_index() / 16 * 16, kColumns - 16);
    const e4m3* own = opaque(tile.at(lane_index() % 16, own_column));
    UNROLL
    for (int row = 0; row < kRows; row += 16) {
      u32 words[4];
      load_matrices<kTranspose>(words, own + row * tile.kSlabColumns);
      visit(row, column, words[0], words[1]);
      if (column + 16 < kWidth) visit(row, column + 16, words[2], words[3]);
    }
  }
}

// sums += a strip of float16 times the transpose of the tile.
template <int kRows, int kColumns, class Left>
DEVICE void add_quantized_dot_products(Fragment<kRows>& sums, const Left& left,
                                       SwizzledTile<e4m3, kRows, kColumns>& tile) {
  for_each_block<false, kColumns>(tile, 0, [&](int row, int column, u32 first, u32 second) {
    const Operand a = left(0, column / 16);
    mma<float16>(sums.values + row / 2, a.words, widen_e4m3_pair(first), widen_e4m3_pair<1>(first));
    mma<float16>(sums.values + row / 2 + 4, a.words, widen_e4m3_pair(second), widen_e4m3_pair<1>(second));
  });
}

// sums += weights times the tile's columns from `first_column` on.
template <int kWidth, int kRows, int kColumns>
DEVICE void add_quantized_rows(Fragment<kWidth>& sums, const Fragment<kRows>& weights,
                               SwizzledTile<e4m3, kRows, kColumns>& tile, int first_column) {
  const RoundedFragment<kRows> left = rounded<float16>(weights);
  for_each_block<true, kWidth>(tile, first_column, [&](int row, int column, u32 first, u32 second) {
    // A word has two channels of one key and of the next. Its halves become the two keys of one channel each.
    first = __byte_perm(first, 0, 0x3120), second = __byte_perm(second, 0, 0x3120);
    float* eight = sums.values + column / 2;
    mma<float16>(eight, left.steps[row / 16], widen_e4m3_pair(first), widen_e4m3_pair(second));
    mma<float16>(eight + 4, left.steps[row / 16], widen_e4m3_pair<1>(first), widen_e4m3_pair<1>(second));
  });
}
