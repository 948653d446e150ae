// Which weights dropout keeps. cuflash/_dropout.py is the same function on the host.
//
// Every weight gets a byte from Philox-2x32. One call serves the eight weights that a lane holds of 16 queries and 16
// keys, provided that tiles start on multiples of 16. When the rows are keys, the verdicts are transposed.
#pragma once

#include "attention/sequence.cuh"
#include "ptx/mma.cuh"

// A bit a weight. In a word, bit 16 is for odd columns, 8 for the later eight keys of 16, and 1 for the later queries.
template <bool kKeyRows, int kColumns>
struct KeptWeights {
  u32 words[(kColumns + 63) / 64];

  DEVICE bool operator()(int half, int slot) const {
    const int later_query = kKeyRows ? slot / 2 % 2 : half, later_key = kKeyRows ? half : slot / 2 % 2;
    return !kHasDropout || words[slot / 16] & 1u << (slot % 2 * 16 + later_key * 8 + slot / 4 % 4 * 2 + later_query);
  }
};

template <bool kKeyRows>
class Dropout {
 public:
  DEVICE Dropout(const Attention& call, const Strip& strip)
      : complement_((256 - call.dropout_threshold) * 0x01010101), row_block_(u32(strip.rows[0]) / 16) {
    if constexpr (kHasDropout) {
      stream_ = mix(mix(integer_at(call.seed, 0)) + (u64(u32(strip.sequence.index)) << 32 | u32(strip.heads[0])));
    }
  }

  template <int kColumns>
  DEVICE KeptWeights<kKeyRows, kColumns> draw(int first_column) const {
    KeptWeights<kKeyRows, kColumns> kept = {};
    if constexpr (kHasDropout) {
      UNROLL
      for (int block = 0; block < kColumns / 16; ++block) {
        const u32 column_block = u32(first_column) / 16 + block;
        const Vector<u32, 2> bytes = philox((kKeyRows ? column_block : row_block_) * 8 + lane_index() / 4,
                                            (kKeyRows ? row_block_ : column_block) * 4 + lane_index() % 4);
        UNROLL
        for (int later = 0; later < 2; ++later) {
          const int bit = block % 4 * 2 + later;
          kept.words[block / 4] |= reach_threshold(bytes[later]) >> (7 - bit) & 0x01010101u << bit;
        }
      }
      UNROLL
      for (int word = 0; kKeyRows && word * 64 < kColumns; ++word)
        kept.words[word] = transpose_matrix(kept.words[word]);
    }
    return kept;
  }

 private:
  // The stream goes into the counter and not the key, which as a constant takes no registers.
  DEVICE Vector<u32, 2> philox(u32 x, u32 y) const {
    x ^= u32(stream_);
    y ^= u32(stream_ >> 32);
    UNROLL
    for (u32 round = 1; round <= 7; ++round) {
      const u64 product = u64(x) * 0xD256D193u;
      x = u32(product >> 32) ^ round * 0x9E3779B9u ^ y;
      y = u32(product);
    }
    return {{x, y}};
  }

  // In the top bit of each byte: whether adding the threshold's complement carries.
  DEVICE u32 reach_threshold(u32 bytes) const {
    const u32 low_sum = (bytes & 0x7f7f7f7f) + (complement_ & 0x7f7f7f7f);
    return (bytes & complement_) | (low_sum & (bytes | complement_));
  }

  // One step of SplitMix64.
  static DEVICE u64 mix(u64 z) {
    z += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  u32 complement_, row_block_;
  u64 stream_ = 0;
};
