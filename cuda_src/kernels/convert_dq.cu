// After a backward pass that added dq to float32 sums: scales, rounds and writes them. A warp takes a strip.
#include "attention/dq_sums.cuh"
#include "attention/gradient.cuh"
#include "ptx/grid.cuh"

constexpr int kColumns = kHeadSize < 128 ? kHeadSize : 128;

extern "C" __global__ void __launch_bounds__(kThreads) convert_dq(const __grid_constant__ Attention call) {
  wait_for_previous_kernel();
  // Against the order of the pass before, whose last strips are still in L2.
  const int ticket = call.schedule.tickets - 1 - int(blockIdx.x * (kThreads / 32) + warp_index());
  if (ticket < 0) return;
  const Tile strip = locate<false, kStripRows>(call, ticket);
  if (!has_rows<false>(strip)) return;

  const bool summed = strip.first_row < strip.sequence.queries.length;
  for (int first = 0; first < kHeadSize; first += kColumns) {
    const LaneSums* sums = dq_sums_of(call, strip, first);
    Fragment<kColumns> dq;
    UNROLL
    for (int eighth = 0; eighth < kColumns / 8; ++eighth) {
      const LaneSums four = summed && first + 8 * eighth < kHeadSize ? read_lane_sums(sums + eighth * 32) : LaneSums{};
      UNROLL
      for (int index = 0; index < 4; ++index) dq.values[4 * eighth + index] = four[index];
    }
    store_gradient<false>(call, strip, dq, first);
  }
}
