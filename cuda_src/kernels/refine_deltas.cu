// Before dsinks in float16. A sink that takes nearly all the weight leaves `out` subnormal, and dout . out with few
// digits or none. For such queries it is computed again, as the sum of weights * dweights.
//
// A warp takes a strip, and usually ends once it has read its rows. There is no shared memory and no barrier.
#include "attention/gradient.cuh"
#include "attention/rows.cuh"
#include "attention/schedule.cuh"
#include "tile/direct.cuh"

constexpr Real kSmallestNormal = 0x1p-14, kSubnormalStep = 0x1p-24;

struct StoredProduct {
  Real value;        // dout . out
  Real uncertainty;  // from the rounding of subnormal channels
  bool underflowed;
};

DEVICE StoredProduct stored_product(const GlobalRows& dout, const GlobalRows& out, int row) {
  using Chunk = Vector<Element, 8>;
  Real sum = 0, absolute_sum = 0, dout_sum = 0;
  for (int first = 0; first < kValueSize; first += 32) {
    const int channel = first + lane_index() % 4 * 8;
    const Chunk a = dout.read<Chunk>(row, channel), b = out.read<Chunk>(row, channel);
    UNROLL
    for (int index = 0; index < 8; ++index) {
      const Real term = widen(a[index]) * widen(b[index]);
      sum += term;
      absolute_sum += magnitude(term);
      dout_sum += magnitude(widen(a[index]));
    }
  }
  dout_sum = quad_sum(dout_sum);
  return {quad_sum(sum), kSubnormalStep * dout_sum, quad_sum(absolute_sum) < kSmallestNormal * dout_sum};
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) refine_deltas(const __grid_constant__ Attention call) {
  const Tile tile = locate<false, kThreads / 32 * kStripRows>(call, blockIdx.x).from_row(warp_index() * kStripRows);
  if (!has_rows<false>(tile)) return;
  const Sequence& sequence = tile.sequence;
  const HeadRows queries = head_rows<false>(call, sequence, tile.head), keys = columns_for<false>(call, tile);
  const GlobalRows out = rows_in(call.out, kValueSize, sequence, sequence.queries, tile.head);
  const StoredProduct stored[2] = {stored_product(queries.weighing, out, tile.first_row + row_of(0)),
                                   stored_product(queries.weighing, out, tile.first_row + row_of(1))};
  if (!__any_sync(kAllLanes, stored[0].underflowed || stored[1].underflowed)) return;

  const Real shifts[2] = {read_statistics(call, tile, tile.first_row + row_of(0)).shift,
                          read_statistics(call, tile, tile.first_row + row_of(1)).shift};
  const BackwardStrip<false, true> strip(call, tile);
  Real sums[2] = {};
  for (Walk<false, kStripRows, kTileColumns> walk(call, tile); walk.more();) {
    const Step step = walk.next();
    auto weights = dot_products<kTileColumns>(queries.scoring, tile.first_row, keys.scoring, step.first_column);
    strip.weigh(weights, step, [&](int half, int) { return shifts[half]; });
    auto terms = dot_products<kTileColumns>(queries.weighing, tile.first_row, keys.weighing, step.first_column);
    strip.differentiate(terms, weights, step, [](int, int) { return Real(0); });
    terms.for_each([&](Real term, int half, int) { sums[half] += term; });
  }

  UNROLL
  for (int half = 0; half < 2; ++half) {
    // A larger correction means that these keys are only a block of those that `out` came from.
    const Real correction = quad_sum(sums[half]) - stored[half].value;
    if (lane_index() % 4 == 0 && stored[half].underflowed && magnitude(correction) <= stored[half].uncertainty)
      statistics_of(call, tile)[tile.first_row + row_of(half)].delta += correction;
  }
}
