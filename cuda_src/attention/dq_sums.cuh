// The float32 sums to which blocks that own keys add their shares of dq.
//
// They lie as the registers do, so that every access is 512 contiguous bytes: by strip of 16 queries, then by 8
// channels, then by lane. Each sequence starts a new strip.
#pragma once

#include "attention/schedule.cuh"

using LaneSums = Vector<float, 4>;

// Lane 0's sums of eight channels of a strip that starts inside the length; the next eight lie 32 further on.
DEVICE LaneSums* dq_sums_of(const Attention& call, const Tile& strip, int first_channel = 0) {
  const Sequence& sequence = strip.sequence;
  const int first = kPacked ? first_tile_of_segment(sequence.queries.begin, sequence.index, kStripRows) : 0;
  const i64 plane = i64(sequence.batch()) * call.q_heads + strip.head;
  const i64 number = plane * call.dq_strips + first + strip.first_row / kStripRows;
  return &element_at<LaneSums>(call.dq_sums, (number * (kHeadSize / 8) + first_channel / 8) * 32);
}

template <int kColumns>
DEVICE LaneSums lane_sums(const Fragment<kColumns>& fragment, int eighth) {
  const Real* values = fragment.values + 4 * eighth;
  return {{float(values[0]), float(values[1]), float(values[2]), float(values[3])}};
}
