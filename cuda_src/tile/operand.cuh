// The operands of mma.sync, for 16-bit elements and for float32.
//
// An operand is 16 rows of the left factor, or 16 columns of the right one, and 32 bytes deep. Its four words are the
// quarters of that. A left operand has the first 16 bytes of rows 0-7, then of rows 8-15, then their second 16 bytes.
// A right operand has both parts of columns 0-7, then of columns 8-15. A quad's lanes share each 16 bytes. Which term
// of the sum lies where does not matter, as long as both factors agree.
#pragma once

#include "ptx/mma.cuh"
#include "tile/fragment.cuh"

struct Operand {
  u32 words[4];
};

constexpr int kOperandDepth = 32 / sizeof(Element);

// A fragment's columns from `step * kOperandDepth` on, as a left operand. Each lane keeps the terms that it has.
template <int kColumns>
DEVICE Operand operand_of(const Fragment<kColumns>& fragment, int step) {
  const Real* values = fragment.values + step * kOperandDepth / 2;
  Operand operand;
  UNROLL
  for (int word = 0; word < 4; ++word) {
    if constexpr (sizeof(Element) == 2) {
      operand.words[word] = pack<Element>(values[2 * word], values[2 * word + 1]);
    } else {
      operand.words[word] = __float_as_uint(values[word % 2 * 2 + word / 2]);
    }
  }
  return operand;
}

// A float32 is the sum of its first 11 bits and the rest. Cutting, unlike rounding, cannot overflow.
DEVICE Operand high_part(Operand operand) {
  UNROLL
  for (u32& word : operand.words) word &= 0xffffe000;
  return operand;
}

DEVICE Operand low_part(Operand operand) {
  UNROLL
  for (u32& word : operand.words) word = __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000));
  return operand;
}

// Adds the products of `kSteps` pairs of operands to 16 columns of a fragment, whose eight registers start at `sums`.
template <int kSteps>
DEVICE void multiply_operands(float* sums, const Operand (&left)[kSteps], const Operand (&right)[kSteps]) {
  auto multiply = [](float* eight, const Operand& a, const Operand& b) {
    mma<Element>(eight, a.words, b.words[0], b.words[1]);
    mma<Element>(eight + 4, a.words, b.words[2], b.words[3]);
  };
  if constexpr (sizeof(Element) == 2) {
    UNROLL
    for (int step = 0; step < kSteps; ++step) multiply(sums, left[step], right[step]);
  } else {
    // Tensor cores cut their sums off, an error that grows with every term. So they only sum a few, the small ones
    // first, and an addition that rounds does the rest.
    float few[8] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      multiply(few, high_part(left[step]), low_part(right[step]));
      multiply(few, low_part(left[step]), high_part(right[step]));
    }
    UNROLL
    for (int step = 0; step < kSteps; ++step) multiply(few, high_part(left[step]), high_part(right[step]));
    UNROLL
    for (int index = 0; index < 8; ++index) add_at_once(sums[index], few[index]);
  }
}
