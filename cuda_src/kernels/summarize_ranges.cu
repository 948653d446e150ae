// Clamps `key_range` to 32 bits, and condenses each block of queries for the walk. A warp takes a block.
#include "attention/visibility.cuh"

DEVICE Interval hull(Interval a, Interval b) { return {min(a.start, b.start), max(a.stop, b.stop)}; }

DEVICE Interval from_lane(Interval interval, int distance) {
  return {__shfl_xor_sync(kAllLanes, interval.start, distance), __shfl_xor_sync(kAllLanes, interval.stop, distance)};
}

extern "C" __global__ void __launch_bounds__(kThreads) summarize_ranges(const __grid_constant__ Attention call) {
  static_assert(kThreads == 32);
  const int blocks = ceil_div(call.q_length, kSummaryBlock), batch = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const int end = min((block + 1) * kSummaryBlock, call.q_length);
  RangeSummary summary = {{call.kv_length, 0}, {0, call.kv_length}};
  for (int query = block * kSummaryBlock + lane_index(); query < end; query += 32) {
    auto read = [&](const Option& side, int open) {
      return given(side) ? clamped_at(side, offset_in(side, call, batch, 0, query), 0, call.kv_length) : open;
    };
    const Interval range = {read(call.range_start, 0), read(call.range_stop, call.kv_length)};
    key_ranges(call, batch)[query] = range;
    summary = {range.start < range.stop ? hull(summary.some, range) : summary.some, summary.all.within(range)};
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    summary = {hull(summary.some, from_lane(summary.some, distance)),
               summary.all.within(from_lane(summary.all, distance))};
  }
  if (lane_index() == 0) range_summaries(call, batch)[block] = summary;
}
