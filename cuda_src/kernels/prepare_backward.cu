// Before the backward pass: each query's statistics, and zeros in the sums of dq if there are any. A warp takes a
// strip.
#include "attention/dq_sums.cuh"
#include "attention/statistics.cuh"
#include "ptx/grid.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) prepare_backward(const __grid_constant__ Attention call) {
  let_next_kernel_start();
  // Against the order of the pass that follows, which then finds its first strips in L2.
  const int ticket = call.schedule.tickets - 1 - int(blockIdx.x * (kThreads / 32) + warp_index());
  if (ticket < 0) return;
  const Tile strip = locate<false, kStripRows>(call, ticket);
  if (!has_rows<false>(strip)) return;

  RowStatistics statistics[2];
  find_statistics(call, strip, statistics);
  if (given(call.dq_sums) && strip.first_row < strip.sequence.queries.length) {
    LaneSums* sums = dq_sums_of(call, strip) + lane_index();
    for (int eighth = 0; eighth < kHeadSize / 8; ++eighth) sums[eighth * 32] = {};
  }
}
