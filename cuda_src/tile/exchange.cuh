// A matrix in shared memory through which warps hand fragments to each other, as left factors.
//
// It lies by strip, by operand, by word and by lane. So each word of an operand is 128 contiguous bytes, which is also
// one matrix of ldmatrix, and needs no swizzle.
#pragma once

#include "tile/warp.cuh"

template <int kRows, int kColumns>
class alignas(128) Exchange {
 public:
  template <int kWidth, int kCount>
  DEVICE void write(const Array<Fragment<kWidth>, kCount>& fragments, u32 first_row, u32 first_column) {
    u32* own = from(first_row, first_column, lane_index());
    UNROLL
    for (int index = 0; index < kCount * kWidth / kOperandDepth; ++index) {
      const int strip = index % kCount, step = index / kCount;
      const Operand operand = operand_of(fragments[strip], step);
      UNROLL
      for (int word = 0; word < 4; ++word) own[offset(strip, step, word)] = operand.words[word];
    }
  }

  // For a sum over the columns.
  DEVICE auto rows_from(u32 first) {
    return [own = from(first, 0, 4 * lane_index())](int strip, int step) {
      Operand operand;
      load_matrices<false>(operand.words, own + offset(strip, step, 0));
      return operand;
    };
  }

  // Transposed, for a sum over the rows.
  DEVICE auto columns_from(u32 first) {
    return [this, first](int strip, int step) {
      const u32 lane = lane_index();
      Operand operand;
      if constexpr (sizeof(Element) == 2) {
        const u32* own = from(0, first, offset(0, 0, lane / 8 % 2 * 2 + lane / 16) + lane % 8 * 4);
        load_matrices<true>(operand.words, own + offset(step, strip, 0));
      } else {
        // Column c of row r is word r / 8 + c % 2 * 2 of lane r % 8 * 4 + c / 2.
        const u32* own = from(0, first, offset(0, 0, lane / 4 % 2 * 2) + column_of(0) * 4 + lane / 8);
        UNROLL
        for (int word = 0; word < 4; ++word) {
          operand.words[word] = own[offset(step / 2, 2 * strip + word % 2, step % 2) + word / 2 * 4];
        }
      }
      return operand;
    };
  }

 private:
  static DEVICE constexpr u32 offset(u32 strip, u32 step, u32 word) {
    return ((strip * (kColumns / kOperandDepth) + step) * 4 + word) * 32;
  }

  DEVICE u32* from(u32 row, u32 column, u32 words) {
    return opaque(words_ + offset(row / kStripRows, column / kOperandDepth, 0) + words);
  }

  u32 words_[kRows * kColumns * sizeof(Element) / 4];
};
