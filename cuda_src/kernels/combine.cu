// Adds up the pieces of the units that decoding cut, and writes their output.
//
// Warps. Each takes some channels of one row at a time. Its lanes form `kWays` groups that read different pieces,
// several at once, because the time here is all spent waiting for L2. There is no shared memory and no barrier.
//
// The blocks are small, so that they can start beside those of the decoding kernel, and the next call beside them.
#include "attention/partials.cuh"
#include "ptx/grid.cuh"

constexpr int kWayLanes = 32 / kWays, kTaskChannels = 4 * kWayLanes, kRowTasks = ceil_div(kValueSize, kTaskChannels);
constexpr int kLaneRecords = 16;

DEVICE Partial from_lane(Partial partial, int distance) {
  auto exchange = [&](auto&... values) { ((values = __shfl_xor_sync(kAllLanes, values, distance)), ...); };
  exchange(partial.mass.exponent, partial.mass.sum, partial.sums[0], partial.sums[1], partial.sums[2], partial.sums[3]);
  return partial;
}

DEVICE void combine_row(const DecodeParams& params, const CutUnit& unit, int row, int first_channel) {
  const int way = lane_index() / kWayLanes, channel = first_channel + lane_index() % kWayLanes * 4;
  Partial sum;
  NO_UNROLL
  for (int first = way; first < unit.count && channel < kValueSize; first += kPiecesAtOnce * kWays) {
    Partial partials[1 + kPiecesAtOnce] = {sum};
    UNROLL
    for (int index = 0; index < kPiecesAtOnce; ++index) {
      const int piece = first + index * kWays, slot = piece == 0 ? unit.first_slot : unit.later_slots + piece - 1;
      if (piece < unit.count) partials[1 + index] = partial_row(params.splits, slot, row).read(channel);
    }
    sum = sum_of(partials);
  }
  UNROLL
  for (int distance = kWayLanes; distance < 32; distance *= 2) sum = sum_of<2>({sum, from_lane(sum, distance)});
  if (way == 0 && channel < kValueSize) unit.place.finish(params.call, row, channel, sum);
}

// A bit for each of the records from `first` on that is in use.
DEVICE u32 records_in_use(const Splits& splits, int first) {
  if (first >= splits.records) return 0;
  const auto flags = static_cast<const Vector<u32, kLaneRecords / 4>*>(splits.in_use)[first / kLaneRecords];
  u32 bits = 0;
  UNROLL
  for (int index = 0; index < kLaneRecords; ++index) bits |= (flags[index / 4] >> index % 4 * 8 & 1) << index;
  return bits & ((1u << min(splits.records - first, kLaneRecords)) - 1);
}

extern "C" __global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 8 : 1)
    combine(const __grid_constant__ DecodeParams params) {
  const Splits& splits = params.splits;
  const int unit_tasks = splits.slot_rows * kRowTasks;
  int task = warp_index() * gridDim.x + blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();

  // Only the records in use are counted, so that all warps have work even if one unit has all the pieces.
  for (int first = 0; first < splits.records; first += 32 * kLaneRecords) {
    const u32 own = records_in_use(splits, first + lane_index() * kLaneRecords);
    const int until = running_sum(__popc(own)), tasks = __shfl_sync(kAllLanes, until, 31) * unit_tasks;
    for (; task < tasks; task += gridDim.x * (kThreads / 32)) {
      const int rank = task / unit_tasks, row = task % unit_tasks / kRowTasks;
      const int lane = __ffs(__ballot_sync(kAllLanes, until > rank)) - 1;
      u32 bits = __shfl_sync(kAllLanes, own, lane);
      for (int after = __shfl_sync(kAllLanes, until, lane) - 1 - rank; after > 0; --after) bits &= bits - 1;
      const CutUnit unit = static_cast<const CutUnit*>(splits.units)[first + lane * kLaneRecords + __ffs(bits) - 1];
      if (row < unit.rows) combine_row(params, unit, row, task % kRowTasks * kTaskChannels);
    }
    task -= tasks;
  }
}
