// The float32 sums to which blocks that own keys add their shares of dq.
//
// They lie as the registers do, so that every access is 512 contiguous bytes: by strip of 16 queries, then by 8
// channels, then by lane. Each sequence starts a new strip. Where an atomic addition takes only one float, the lanes'
// first floats lie together instead, then their second, and so on.
#pragma once

#include "attention/schedule.cuh"
#include "ptx/atomic.cuh"

using LaneSums = Vector<float, 4>;

// The number of a strip that starts inside the length.
DEVICE int dq_strip_of(const Attention& call, const Tile& strip) {
  const Sequence& sequence = strip.sequence;
  const int first = kPacked ? first_tile_of_segment(sequence.queries.begin, sequence.index, kStripRows) : 0;
  return (sequence.batch() * call.q_heads + strip.head) * call.dq_strips + first + u32(strip.first_row) / kStripRows;
}

// Lane 0's sums of eight channels of a strip; the next eight lie 32 further on.
DEVICE LaneSums* dq_sums_at(const Attention& call, u32 number, int first_channel) {
  return &element_at<LaneSums>(call.dq_sums, (i64(number) * (kHeadSize / 8) + first_channel / 8) * 32);
}

DEVICE LaneSums* dq_sums_of(const Attention& call, const Tile& strip, int first_channel = 0) {
  return dq_sums_at(call, dq_strip_of(call, strip), first_channel);
}

template <int kColumns>
DEVICE LaneSums lane_sums(const Fragment<kColumns>& fragment, int eighth) {
  const Real* values = fragment.values + 4 * eighth;
  return {{float(values[0]), float(values[1]), float(values[2]), float(values[3])}};
}

// These two take lane 0's sums.
DEVICE void add_lane_sums(LaneSums* sums, LaneSums share) {
  if constexpr (kHasVectorAtomics) {
    atomic_add(sums[lane_index()].values, share[0], share[1], share[2], share[3]);
  } else {
    UNROLL
    for (int index = 0; index < 4; ++index) atomic_add(sums[8 * index].values + lane_index(), share[index]);
  }
}

DEVICE LaneSums read_lane_sums(const LaneSums* sums) {
  if constexpr (kHasVectorAtomics) return sums[lane_index()];
  const float* own = sums->values + lane_index();
  return {{own[0], own[32], own[64], own[96]}};
}
