// The forward pass for what the other kernels cannot take: float64, and tiles too large for a card.
//
// Each warp owns a strip of queries, and sums `kPassChannels` channels at a time, in passes that each compute the
// scores again. There is no shared memory and no barrier; a block's warps meet only in the cache.
#include "attention/forward.cuh"
#include "attention/rows.cuh"
#include "attention/schedule.cuh"
#include "tile/direct.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1) forward_simple(const __grid_constant__ Attention call) {
  const Tile own = locate<false, kThreads / 32 * kStripRows>(call, blockIdx.x).from_row(warp_index() * kStripRows);
  if (!has_rows<false>(own)) return;
  const GlobalRows queries = head_rows<false>(call, own.sequence, own.head).scoring;
  const HeadRows keys = columns_for<false>(call, own);

  NO_UNROLL
  for (int first_channel = 0; first_channel < kValueSize; first_channel += kPassChannels) {
    ForwardStrip strip(call, own);
    Fragment<kPassChannels> out = {};
    for (Walk<false, kStripRows, kTileColumns> walk(call, own); walk.more();) {
      const Step step = walk.next();
      auto scores = dot_products<kTileColumns>(queries, own.first_row, keys.scoring, step.first_column);
      strip.weigh(scores, step);
      strip.rescale(out);
      add_weighted_rows(out, scores, keys.weighing.from_channel(first_channel), step.first_column);
    }
    strip.conclude();
    strip.store(out, first_channel);
  }
}
