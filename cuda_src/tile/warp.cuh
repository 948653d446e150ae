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
  // The same terms of every slab follow each other, because they share the registers of their addresses.
  constexpr int kSteps = 16 / kOperandDepth, kSlabs = kSteps == 1 && kDepth % 64 == 0 ? kDepth / 64 : 1;
  UNROLL
  for (int turn = 0; turn < kDepth / 16; ++turn) {
    const int first = (turn % kSlabs * (kDepth / 16 / kSlabs) + turn / kSlabs) * kSteps;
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

// The same for factors that both lie in shared memory. Unrolled, float32's short sums would all start early and crowd
// out the registers, and take long to compile.
template <int kDepth, int kColumns, int kCount, class Left, class Right>
DEVICE void add_shared_product(Array<Fragment<kColumns>, kCount>& sums, Left left, Right right) {
  constexpr int kTurn = sizeof(Element) == 2 ? kDepth : 16;
  NO_UNROLL
  for (int first = 0; first < kDepth / kOperandDepth; first += kTurn / kOperandDepth) {
    add_product<kTurn>(
        sums, [&](int strip, int step) { return left(strip, first + step); },
        [&](int sixteenth, int step) { return right(sixteenth, first + step); });
  }
}

// One lane's element in each block of 8 x 8 or more of a tile, counted from the warp's corner.
template <int kRows, int kColumns>
class LanePlace {
 public:
  DEVICE LanePlace(const SwizzledTile<Element, kRows, kColumns>& tile, u32 first_row, u32 first_column, u32 lane_row,
                   u32 lane_column)
      : corner_(reinterpret_cast<const u8*>(&tile) + first_row * 128),
        first_byte_(first_column * sizeof(Element)),
        lane_offset_(lane_row * 128 + (lane_column * sizeof(Element) ^ lane_row % 8 * 16)) {}

  // Only a move inside the slab's row changes the swizzle. The rest stays a constant.
  DEVICE const u32* at(u32 row, u32 column) const {
    const u32 bytes = column * sizeof(Element), across = first_byte_ + bytes % 128;
    const u8* place = opaque(corner_ + across / 128 * kRows * 128 + (lane_offset_ ^ across % 128));
    return reinterpret_cast<const u32*>(place + (bytes / 128 * kRows + row) * 128);
  }

 private:
  const u8* corner_;
  u32 first_byte_, lane_offset_;
};

enum Place { kLeft, kRight };

// A tile's rows from `first` on as a factor of a sum over its columns. The other factor must come from here too.
template <Place kPlace, int kRows, int kColumns>
DEVICE auto rows_of(SwizzledTile<Element, kRows, kColumns>& tile, int first = 0) {
  return [&tile, first](int sixteenth, int step) {
    const int lane = lane_index(), row = kPlace == kLeft ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int column = (kPlace == kLeft ? lane / 16 : lane / 8 % 2) * kOperandDepth / 2;
    Operand operand;
    load_matrices<false>(operand.words,
                         LanePlace(tile, first, 0, row, column).at(16 * sixteenth, step * kOperandDepth));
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
      load_matrices<true>(operand.words,
                          LanePlace(tile, 0, first, lane % 16, lane / 16 * 8).at(16 * step, 16 * sixteenth));
    } else {
      UNROLL
      for (int word = 0; word < 4; ++word) {
        const LanePlace place(tile, 0, first, column_of(word % 2), lane / 4);
        operand.words[word] = *place.at(8 * step, 16 * sixteenth + word / 2 * 8);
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
