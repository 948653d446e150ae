// Which weights dropout keeps. cuflash/_dropout.py is the same function on the host.
//
// Every weight gets 16 bits from Philox-2x32. One call serves queries i and i + 8 against keys j and j + 8, which one
// lane holds whether the rows are queries or keys, provided that tiles start on multiples of 16.
#pragma once

#include "attention/sequence.cuh"

template <bool kKeyRows>
class Dropout {
 public:
  DEVICE Dropout(const Attention& call, const Strip& strip)
      : threshold_(call.dropout_threshold << 16), row_word_(u32(strip.rows[0]) / 16 * 8 + u32(strip.rows[0]) % 8) {
    if constexpr (kHasDropout) {
      stream_ = mix(mix(integer_at(call.seed, 0)) + (u64(u32(strip.sequence.index)) << 32 | u32(strip.heads[0])));
    }
  }

  // The four scores that share a call to the generator also share its instructions, once this is unrolled.
  DEVICE bool keeps(int first_column, int half, int slot) const {
    if constexpr (!kHasDropout) return true;
    const u32 column_word = u32(first_column) / 2 + slot / 4 * 8 + column_of(slot % 2);
    u32 x = kKeyRows ? column_word : row_word_, y = (kKeyRows ? row_word_ : column_word) ^ u32(stream_ >> 32);
    UNROLL
    for (u32 round = 0; round < 7; ++round) {
      const u64 product = u64(x) * 0xD256D193u;
      x = u32(product >> 32) ^ (u32(stream_) + round * 0x9E3779B9u) ^ y;
      y = u32(product);
    }
    const bool later_query = kKeyRows ? slot / 2 % 2 : half, later_key = kKeyRows ? half : slot / 2 % 2;
    const u32 word = later_query ? y : x;
    return (later_key ? word : word << 16) >= threshold_;
  }

 private:
  // One step of SplitMix64.
  static DEVICE u64 mix(u64 z) {
    z += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  u32 threshold_, row_word_;
  u64 stream_ = 0;
};
