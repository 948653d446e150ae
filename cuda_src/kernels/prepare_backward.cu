// Before the backward pass: each query's statistics, and zeros in the sums of dq if there are any. A warp takes a
// strip.
#include "attention/dq_sums.cuh"
#include "attention/gradient.cuh"
#include "ptx/grid.cuh"

// Far from 0, the rounding of lse alone could overflow the exponent. A margin above it keeps the weights finite.
DEVICE Real shift_for(Real lse) {
  const Real shift = lse * kLog2OfE, rounding = kSame<Real, float> ? 0x1p-20 : 0x1p-49;
  return shift + larger(magnitude(shift) * rounding - 1, Real(0));
}

// This lane's part of dout . out.
DEVICE Real partial_delta(const Attention& call, const Tile& strip, int row) {
  constexpr int kChunk = 16 / sizeof(Element);
  using Chunk = Vector<Element, kChunk>;
  const auto* out = reinterpret_cast<const Chunk*>(row_pointer(call.out, strip.sequence.batch(), strip.head, row));
  const auto* dout = reinterpret_cast<const Chunk*>(row_pointer(call.dout, strip.sequence.batch(), strip.head, row));
  Real sum = 0;
  _Pragma("unroll 4") for (int first = 0; first < kValueSize / kChunk; first += 4) {
    // A lane past the end reads the first chunk again, because a branch would keep the loads apart.
    const int chunk = first + lane_index() % 4;
    const bool inside = chunk * kChunk < call.out.channels;
    const Chunk a = out[inside ? chunk : 0], b = dout[inside ? chunk : 0];
    Real part = 0;
    UNROLL
    for (int index = 0; index < kChunk; ++index) part += widen(a[index]) * widen(b[index]);
    sum += inside ? part : 0;
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) prepare_backward(const __grid_constant__ Attention call) {
  let_next_kernel_start();
  // Against the order of the pass that follows, which then finds its first strips in L2.
  const int ticket = call.schedule.tickets - 1 - int(blockIdx.x * (kThreads / 32) + warp_index());
  if (ticket < 0) return;
  const Tile strip = locate<false, kStripRows>(call, ticket);
  if (!has_rows<false>(strip)) return;
  const Side& queries = strip.sequence.queries;

  RowStatistics statistics[2] = {{infinity(), 0}, {infinity(), 0}};
  if (strip.first_row < queries.length) {
    // Both rows' loads come before anything that waits for them.
    Real lse[2], dlse[2], products[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = queries.begin + min(strip.first_row + row_of(half), queries.length - 1);
      auto read = [&](const Option& option) {
        return element_at<Real>(option, offset_in(option, call, strip.sequence.batch(), strip.head, row));
      };
      lse[half] = read(call.lse);
      dlse[half] = given(call.dlse) ? read(call.dlse) : 0;
      products[half] = partial_delta(call, strip, row);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real delta = quad_sum(products[half]) - dlse[half];
      if (strip.first_row + row_of(half) < queries.length && lse[half] != -infinity())
        statistics[half] = {shift_for(lse[half]), delta};
    }
    if (given(call.dq_sums)) {
      LaneSums* sums = dq_sums_of(call, strip) + lane_index();
      for (int eighth = 0; eighth < kHeadSize / 8; ++eighth) sums[eighth * 32] = {};
    }
  }
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = strip.first_row + row_of(half);
    if (lane_index() % 4 == 0 && query < queries.rows) statistics_of(call, strip)[query] = statistics[half];
  }
}
