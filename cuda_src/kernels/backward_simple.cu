// The backward pass for what the other kernels cannot take: float64, and tiles too large for a card.
//
// Each warp owns a strip of keys and sums dk and dv, or a strip of queries and sums dq, `kPassChannels` channels at a
// time, in passes that each compute the scores again. There is no shared memory, no barrier and no atomic addition.
#include "attention/gradient.cuh"
#include "attention/rows.cuh"
#include "attention/schedule.cuh"
#include "tile/direct.cuh"

constexpr int kChannels = kKeyRows && kValueSize > kHeadSize ? kValueSize : kHeadSize;

extern "C" __global__ void __launch_bounds__(kThreads, 1) backward_simple(const __grid_constant__ Attention call) {
  const Tile own = locate<kKeyRows, kThreads / 32 * kStripRows>(call, blockIdx.x).from_row(warp_index() * kStripRows);
  if (!has_rows<kKeyRows>(own)) return;
  const HeadRows rows = head_rows<kKeyRows>(call, own.sequence, own_head_of<kKeyRows>(call, own));
  const Interval heads = query_heads_of<kKeyRows>(call, own);

  NO_UNROLL
  for (int first_channel = 0; first_channel < kChannels; first_channel += kPassChannels) {
    Fragment<kPassChannels> scoring_sum = {}, dv = {};
    for (int head = heads.start; head < heads.stop; ++head) {
      const Tile tile = own.with_head(head);
      const HeadRows columns = columns_for<kKeyRows>(call, tile);
      const BackwardStrip<kKeyRows> strip(call, tile);
      for (Walk<kKeyRows, kStripRows, kTileColumns> walk(call, tile); walk.more();) {
        const Step step = walk.next();
        const int first = step.first_column;
        auto statistics = [&](int half, int slot) {
          return read_statistics(call, tile, kKeyRows ? first + column_of(slot) : tile.first_row + row_of(half));
        };
        auto scores = dot_products<kTileColumns>(rows.scoring, own.first_row, columns.scoring, first);
        const auto weights =
            strip.weigh(scores, step, [&](int half, int slot) { return statistics(half, slot).shift; });
        if (kKeyRows && first_channel < kValueSize) {
          add_weighted_rows(dv, weights, columns.weighing.from_channel(first_channel), first);
        }
        if (first_channel >= kHeadSize) continue;
        auto gradients = dot_products<kTileColumns>(rows.weighing, own.first_row, columns.weighing, first);
        strip.differentiate(gradients, scores, step, [&](int half, int slot) { return statistics(half, slot).delta; });
        add_weighted_rows(scoring_sum, gradients, columns.scoring.from_channel(first_channel), first);
      }
    }
    if constexpr (kKeyRows) store_dv(call, own, dv, first_channel);
    store_gradient<kKeyRows>(call, own, scoring_sum, first_channel);
  }
}
