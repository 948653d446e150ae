// Products of one warp whose factors come straight from global memory, for any element type and any number of channels.
#pragma once

#include "tile/operand.cuh"

// A strip's rows of `left` times the transpose of some rows of `right`.
// Here and below, the factors are `GlobalRows` or read like them.
template <int kColumns, class Left, class Right>
DEVICE Fragment<kColumns> dot_products(const Left& left, int first_row, const Right& right, int first_column) {
  constexpr int kChunk = 16 / sizeof(Element);
  Fragment<kColumns> sums = {};
  if constexpr (kOnTensorCores) {
    // A quad reads 64 bytes of a row, which are its terms of two operands.
    using Words = Vector<u32, 4>;
    NO_UNROLL
    for (int first = 0; first < left.channels; first += 4 * kChunk) {
      auto read = [&](const auto& rows, int row) {
        return rows.template read<Words>(row, first + lane_index() % 4 * kChunk);
      };
      const Words top = read(left, first_row + row_of(0)), bottom = read(left, first_row + row_of(1));
      const Operand a[2] = {{{top[0], bottom[0], top[1], bottom[1]}}, {{top[2], bottom[2], top[3], bottom[3]}}};
      UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        const Words low = read(right, first_column + column + row_of(0));
        const Words high = read(right, first_column + column + row_of(1));
        const Operand b[2] = {{{low[0], low[1], high[0], high[1]}}, {{low[2], low[3], high[2], high[3]}}};
        multiply_operands(sums.values + column / 2, a, b);
      }
    }
  } else {
    using Chunk = Vector<Element, kChunk>;
    NO_UNROLL
    for (int first = 0; first < left.channels; first += kChunk) {
      const Chunk a[2] = {left.template read<Chunk>(first_row + row_of(0), first),
                          left.template read<Chunk>(first_row + row_of(1), first)};
      UNROLL
      for (int slot = 0; slot < kColumns / 4; ++slot) {
        const Chunk b = right.template read<Chunk>(first_column + column_of(slot), first);
        UNROLL
        for (int index = 0; index < 2 * kChunk; ++index) {
          Real& sum = sums(index % 2, slot);
          sum = multiply_add(widen(a[index % 2][index / 2]), widen(b[index / 2]), sum);
        }
      }
    }
  }
  return sums;
}

// sums += weights times the rows of `right` from `first_row` on. The lanes of a quad lend their weights in turn.
template <int kColumns, int kDepth, class Right>
DEVICE void add_weighted_rows(Fragment<kColumns>& sums, const Fragment<kDepth>& weights, const Right& right,
                              int first_row) {
  NO_UNROLL
  for (int lender = 0; lender < 4; ++lender) {
    UNROLL
    for (int term = 0; term < kDepth / 4; ++term) {
      const int row = first_row + 2 * lender + term / 2 * 8 + term % 2;
      const Real lent[2] = {__shfl_sync(kAllLanes, weights(0, term), lender, 4),
                            __shfl_sync(kAllLanes, weights(1, term), lender, 4)};
      if (row >= right.length) continue;
      UNROLL
      for (int slot = 0; slot < kColumns / 4; slot += 2) {
        const auto pair = right.template read<Vector<Element, 2>>(row, column_of(slot));
        UNROLL
        for (int index = 0; index < 4; ++index) {
          Real& sum = sums(index / 2, slot + index % 2);
          sum = multiply_add(lent[index / 2], widen(pair[index % 2]), sum);
        }
      }
    }
  }
}
