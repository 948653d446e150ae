// Whole matrix products of one warp, on swizzled tiles and fragments.
//
// A factor is a function from (sixteenth, step) to an operand: the first counts strips of the left factor, or 16
// columns of the right one, and the second counts along the sum. Unrolled, each load is one of at most four addresses
// plus a constant.
#pragma once

#include "tile/operand.cuh"
#include "tile/swizzled.cuh"

template <class T, int kCount>
struct Array {
  T values[kCount];
  DEVICE T& operator[](int index) { return values[index]; }
  DEVICE const T& operator[](int index) const { return values[index]; }
};

// {make(0), make(1), ...}
template <int kCount, class Make, class... Made>
DEVICE auto array_of(Make make, Made... made) {
  if constexpr (sizeof...(Made) == kCount) {
    return Array<decltype(make(0)), kCount>{{made...}};
  } else {
    return array_of<kCount>(make, made..., make(sizeof...(Made)));
  }
}

// sums += left right, a sum of `kDepth` terms. Each operand of `right` serves all strips.
template <int kDepth, int kColumns, int kCount, class Left, class Right>
DEVICE void add_product(Array<Fragment<kColumns>, kCount>& sums, Left left, Right right) {
  constexpr int kSteps = 16 / kOperandDepth;
  UNROLL
  for (int first = 0; first < kDepth / kOperandDepth; first += kSteps) {
    Operand a[kCount][kSteps], b[kSteps];
    UNROLL
    for (int index = 0; index < kCount * kSteps; ++index) {
      a[index / kSteps][index % kSteps] = left(index / kSteps, first + index % kSteps);
    }
    UNROLL
    for (int sixteenth = 0; sixteenth < kColumns / 16; ++sixteenth) {
      UNROLL
      for (int step = 0; step < kSteps; ++step) b[step] = right(sixteenth, first + step);
      UNROLL
      for (int strip = 0; strip < kCount; ++strip) multiply_operands(sums[strip].values + 8 * sixteenth, a[strip], b);
    }
  }
}

// The element `rows` (a multiple of 8) below and `columns` right of (row, column). Only what changes the swizzle takes
// part in it, so that the rest stays a constant.
template <int kRows, int kColumns>
DEVICE const Element* moved(SwizzledTile<Element, kRows, kColumns>& tile, u32 row, u32 column, int rows, int columns) {
  constexpr int kWidth = 128 / sizeof(Element);
  return tile.at(row, column + columns % kWidth) + columns / kWidth * kRows * kWidth + rows * kWidth;
}

enum Place { kLeft, kRight };

// A tile's rows from `first` on as a factor of a sum over its columns. The other factor must come from here too.
template <Place kPlace, int kRows, int kColumns>
DEVICE auto rows_of(SwizzledTile<Element, kRows, kColumns>& tile, int first = 0) {
  return [&tile, first](int sixteenth, int step) {
    const int lane = lane_index(), row = kPlace == kLeft ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int column = (kPlace == kLeft ? lane / 16 : lane / 8 % 2) * kOperandDepth / 2;
    Operand operand;
    load_matrices<false>(operand.words, moved(tile, row, column, first + 16 * sixteenth, step * kOperandDepth));
    return operand;
  };
}

// A tile's columns from `first` on as the right factor of a sum over its rows, in the order of a fragment's terms.
template <int kRows, int kColumns>
DEVICE auto columns_of(SwizzledTile<Element, kRows, kColumns>& tile, int first = 0) {
  return [&tile, first](int sixteenth, int step) {
    const int lane = lane_index();
    Operand operand;
    if constexpr (sizeof(Element) == 2) {
      load_matrices<true>(operand.words, moved(tile, lane % 16, first + lane / 16 * 8, 16 * step, 16 * sixteenth));
    } else {
      UNROLL
      for (int word = 0; word < 4; ++word) {
        const Element* place =
            moved(tile, column_of(word % 2), first + lane / 4, 8 * step, 16 * sixteenth + word / 2 * 8);
        operand.words[word] = *reinterpret_cast<const u32*>(place);
      }
    }
    return operand;
  };
}

// Fragments as a left factor.
template <int kColumns, int kCount>
DEVICE auto rows_of(const Array<Fragment<kColumns>, kCount>& fragments) {
  return [&fragments](int strip, int step) { return operand_of(fragments[strip], step); };
}

// A left factor that is loaded once and stays in registers.
template <int kCount, int kDepth>
struct HeldFactor {
  Operand operands[kCount][kDepth / kOperandDepth];

  template <class Factor>
  DEVICE void load(Factor factor) {
    UNROLL
    for (int index = 0; index < kCount * kDepth / kOperandDepth; ++index) {
      operands[index % kCount][index / kCount] = factor(index % kCount, index / kCount);
    }
  }

  DEVICE Operand operator()(int strip, int step) const { return operands[strip][step]; }
};
