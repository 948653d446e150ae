// A matrix in shared memory through which warps hand fragments to each other, as left factors.
//
// Each word of an operand is 128 contiguous bytes, which is also one matrix of ldmatrix. So it needs no swizzle.
#pragma once

#include "tile/warp.cuh"

template <int kRows, int kColumns>
struct alignas(128) Exchange {
  u32 words[kRows / kStripRows][kColumns / kOperandDepth][4][32];

  template <int kWidth, int kCount>
  DEVICE void write(const Array<Fragment<kWidth>, kCount>& fragments, u32 first_row, u32 first_column) {
    UNROLL
    for (int index = 0; index < kCount * kWidth / kOperandDepth; ++index) {
      const int strip = index % kCount, step = index / kCount;
      const Operand operand = operand_of(fragments[strip], step);
      auto& place = words[first_row / kStripRows + strip][first_column / kOperandDepth + step];
      UNROLL
      for (int word = 0; word < 4; ++word) place[word][lane_index()] = operand.words[word];
    }
  }

  // For a sum over the columns.
  DEVICE auto rows_from(u32 first) const {
    return [this, first](int strip, int step) {
      Operand operand;
      load_matrices<false>(operand.words,
                           &words[first / kStripRows + strip][step][lane_index() / 8][lane_index() % 8 * 4]);
      return operand;
    };
  }

  // Transposed, for a sum over the rows.
  DEVICE auto columns_from(u32 first) const {
    return [this, first](int strip, int step) {
      const int lane = lane_index(), across = first / kOperandDepth + strip * 16 / kOperandDepth;
      Operand operand;
      if constexpr (sizeof(Element) == 2) {
        load_matrices<true>(operand.words, &words[step][across][lane / 8 % 2 * 2 + lane / 16][lane % 8 * 4]);
      } else {
        UNROLL
        for (int word = 0; word < 4; ++word) {
          const int row = column_of(word / 2), column = lane / 4;
          operand.words[word] = words[step / 2][across + word % 2][step % 2 + column % 2 * 2][row * 4 + column / 2];
        }
      }
      return operand;
    };
  }
};
