// Lists, in order, the segments of a packed batch over a cache that have too many queries for decoding. The forward
// kernels then need no tickets for the many that have few. One warp does it all.
#include "attention/schedule.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) list_long_segments(const __grid_constant__ Attention call) {
  static_assert(kThreads == 32);
  int* list = &element_at<int>(call.long_segments, 0);
  int count = 0;
  for (int first = 0; first < segment_count(call); first += 32) {
    const int segment = first + lane_index();
    auto begin = [&](int index) { return segment_begin(call, call.cu_seqlens_q, call.q_length, index); };
    const bool is_long = begin(segment + 1) - begin(segment) > call.most_decoded;
    const u32 all = __ballot_sync(kAllLanes, is_long);
    const int place = count + __popc(all & ((1u << lane_index()) - 1));
    if (is_long && place < call.long_segment_count) list[place] = segment;
    count += __popc(all);
  }
  // The segment after the last begins at the end, and has no rows.
  for (int place = count + lane_index(); place < call.long_segment_count; place += 32)
    list[place] = segment_count(call);
}
