// Rotary position embedding: the first `2 * call.rotary_pairs` channels of a row turn in pairs.
#pragma once

#include "attention/sequence.cuh"

class Rotation {
 public:
  // For a sequence's `row`th new token, which stands at `position` unless the caller's `positions` say otherwise.
  DEVICE Rotation(const Attention& call, const Sequence& sequence, int row, i64 position) : call_(call) {
    if (given(call.positions)) {
      position = integer_at(call.positions,
                            offset_in(call.positions, call, sequence.batch(), 0, sequence.queries.begin + row));
    }
    position_ = clamp<i64>(position, 0, call.rotary_positions - 1);
  }

  // The channel of a pair's first or second member.
  DEVICE int channel_of(int pair, int member) const {
    return call_.rotary_interleaved ? 2 * pair + member : pair + member * call_.rotary_pairs;
  }

  // One channel of the rotated row.
  DEVICE Real at(const Element* row, int channel) const {
    const int pairs = call_.rotary_pairs;
    if (channel >= 2 * pairs) return widen(row[channel]);
    const int member = call_.rotary_interleaved ? channel % 2 : channel >= pairs;
    const int pair = call_.rotary_interleaved ? channel / 2 : channel - member * pairs;
    const Real own = widen(row[channel]), other = widen(row[channel_of(pair, 1 - member)]);
    return turned(own, member ? other : -other, pair);
  }

  DEVICE void turn(Element& first, Element& second, int pair) const {
    const Real x = widen(first), y = widen(second);
    first = narrow<Element>(turned(x, -y, pair));
    second = narrow<Element>(turned(y, x, pair));
  }

 private:
  DEVICE Real turned(Real own, Real other, int pair) const {
    return multiply_add(own, look_up(call_.cos, pair), other * look_up(call_.sin, pair));
  }

  DEVICE Real look_up(const Option& table, int pair) const {
    return real_at(table, position_ * table.query_stride + pair * table.key_stride);
  }

  const Attention& call_;
  i64 position_;
};
