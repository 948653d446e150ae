// Before the backward pass: each query's statistics, and zeros in the sums of dq if there are any. A warp takes a
// strip.
#include "attention/dq_sums.cuh"
#include "attention/gradient.cuh"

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
    const int chunk = first + lane_index() % 4;
    const bool inside = chunk * kChunk < call.out.channels;
    const Chunk a = inside ? out[chunk] : Chunk{}, b = inside ? dout[chunk] : Chunk{};
    UNROLL
    for (int index = 0; index < kChunk; ++index) sum += widen(a[index]) * widen(b[index]);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) prepare_backward(const __grid_constant__ Attention call) {
  const int ticket = blockIdx.x * (kThreads / 32) + warp_index();
  if (ticket >= call.schedule.tickets) return;
  const Tile strip = locate<false, kStripRows>(call, ticket);
  if (!has_rows<false>(strip)) return;
  const Side& queries = strip.sequence.queries;

  RowStatistics statistics[2] = {{infinity(), 0}, {infinity(), 0}};
  if (strip.first_row < queries.length) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = queries.begin + min(strip.first_row + row_of(half), queries.length - 1);
      auto read = [&](const Option& option) {
        return element_at<Real>(option, offset_in(option, call, strip.sequence.batch(), strip.head, row));
      };
      const Real lse = read(call.lse), dlse = given(call.dlse) ? read(call.dlse) : 0;
      const Real delta = quad_sum(partial_delta(call, strip, row)) - dlse;
      if (strip.first_row + row_of(half) < queries.length && lse != -infinity()) {
        statistics[half] = {shift_for(lse), delta};
      }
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
