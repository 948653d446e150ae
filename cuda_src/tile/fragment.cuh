// Sixteen rows of a matrix, spread over the registers of one warp as both wgmma and mma.sync leave them.
//
// The four lanes of a quad share two rows, 8 apart: the two `half`s. In each, a lane holds two adjacent columns of
// every eight: its `slot`s.
#pragma once

#include "tile/real.cuh"

constexpr int kStripRows = 16;

DEVICE int row_of(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int column_of(int slot) { return lane_index() % 4 * 2 + slot / 2 * 8 + slot % 2; }

template <int kColumns>
struct Fragment {
  Real values[kColumns / 2];

  DEVICE Real& operator()(int half, int slot) { return values[slot / 2 * 4 + half * 2 + slot % 2]; }
  DEVICE Real operator()(int half, int slot) const { return values[slot / 2 * 4 + half * 2 + slot % 2]; }

  // Calls visit(value, half, slot) for each register, in the order in which the next product needs them.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
    UNROLL
    for (int index = 0; index < kColumns / 2; ++index) {
      visit(values[index], index / 2 % 2, index / 4 * 2 + index % 2);
    }
  }

  DEVICE void scale_rows(const Real (&factors)[2]) {
    for_each([&](Real& value, int half, int) { value *= factors[half]; });
  }
};

// A fragment rounded to 16 bits: the left operand of a product, one row of `steps` for every 16 columns.
template <int kColumns>
struct RoundedFragment {
  u32 steps[kColumns / 16][4];
};

template <class Rounded = Element, int kColumns>
DEVICE RoundedFragment<kColumns> rounded(const Fragment<kColumns>& fragment) {
  RoundedFragment<kColumns> result;
  UNROLL
  for (int pair = 0; pair < kColumns / 4; ++pair) {
    result.steps[pair / 4][pair % 4] = pack<Rounded>(fragment.values[2 * pair], fragment.values[2 * pair + 1]);
  }
  return result;
}

DEVICE Real quad_sum(Real value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

DEVICE Real quad_max(Real value) {
  value = larger(value, __shfl_xor_sync(kAllLanes, value, 1));
  return larger(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Word w of a quad's lane l changes places with word l of lane w.
DEVICE void quad_transpose(Vector<u32, 4>& words) {
  UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = lane_index() & bit;
    UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? received : words[low];
      words[low | bit] = upper ? words[low | bit] : received;
    }
  }
}

// Writes the first `columns` of one half to `row`, if `wanted`. Both are multiples of 16 bytes.
template <int kColumns>
DEVICE void store_row(Element* row, const Fragment<kColumns>& fragment, int half, int columns, bool wanted) {
  if constexpr (sizeof(Element) == 2) {
    // Transposed, a lane's pairs become 16 adjacent bytes, and the quad writes whole sectors.
    UNROLL
    for (int first = 0; first < kColumns; first += 32) {
      Vector<u32, 4> words = {};
      UNROLL
      for (int word = 0; word < 4; ++word) {
        const int slot = first / 4 + 2 * word;
        if (slot < kColumns / 4) words[word] = pack<Element>(fragment(half, slot), fragment(half, slot + 1));
      }
      quad_transpose(words);
      const int column = first + lane_index() % 4 * 8;
      const bool inside = column < columns && (first + 32 <= kColumns || column < kColumns);
      if (wanted && inside) *reinterpret_cast<Vector<u32, 4>*>(row + column) = words;
    }
  } else {
    UNROLL
    for (int slot = 0; slot < kColumns / 4; slot += 2) {
      const Vector<Real, 2> pair = {{fragment(half, slot), fragment(half, slot + 1)}};
      if (wanted && column_of(slot) < columns) *reinterpret_cast<Vector<Real, 2>*>(row + column_of(slot)) = pair;
    }
  }
}
