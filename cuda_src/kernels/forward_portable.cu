// The forward pass on any card with tensor cores: a block per tile of queries, mma.sync for the products and cp.async
// for the loads.
//
// Warps. All load together, and each owns `kStrips` strips of queries. Values too wide for the registers are summed
// `kValueColumns` channels at a time, in passes that each compute the scores again.
//
// Shared memory. Q, and one or two stages of K and V. The output goes from the registers to global memory.
//
// Barriers. Each says that what was asked for after the one before has landed, and that all warps have done with what
// is asked for next. With two stages there is one a step, and K and V load under the whole step before. With one stage
// there are two: V loads under the scores, and the next K under the weighted sum.
#include "attention/cached_rows.cuh"
#include "attention/forward.cuh"
#include "attention/schedule.cuh"
#include "tile/warp.cuh"

constexpr int kWarpRows = kStrips * kStripRows;
static_assert(kThreads / 32 * kWarpRows == kTileQueries);

struct Shared {
  SwizzledTile<Element, kTileQueries, kHeadSize> q;
  SwizzledTile<Element, kTileKeys, kHeadSize> k[kStages];
  SwizzledTile<Element, kTileKeys, kValueColumns> v[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE void attend(const Attention& call, Shared& shared, const Tile& tile, int first_channel) {
  const int first_row = warp_index() * kWarpRows;
  const auto keys = keys_for(call, tile);
  const auto values = keys.weighing.from_channel(first_channel);

  Walk<false, kTileQueries, kTileKeys> walk(call, tile);
  const bool lacks_page = kIsPaged && lacks_pages(call, tile);
  Step next;
  bool more;
  auto ask_for_next = [&](int stage) {
    more = walk.more();
    next = next_or_outside(walk);
    keys.scoring.copy_to(shared.k[stage], next.first_column);
    if constexpr (kStages == 2) values.copy_to(shared.v[stage], next.first_column);
  };
  ask_for_next(0);

  auto strips =
      array_of<kStrips>([&](int strip) { return ForwardStrip(call, tile.from_row(first_row + strip * kStripRows)); });
  Array<Fragment<kValueColumns>, kStrips> out = {};
  HeldFactor<kStrips, kHeadSize> queries;
  finish_block_copies();
  if constexpr (kHoldsQueries) queries.load(rows_of<kLeft>(shared.q, first_row));

  NO_UNROLL
  for (int stage = 0; more; stage ^= kStages - 1) {
    const Step step = {next.first_column, next.partial || lacks_page};
    if constexpr (kStages == 2) {
      ask_for_next(stage ^ 1);
    } else {
      values.copy_to(shared.v[0], step.first_column);
    }

    Array<Fragment<kTileKeys>, kStrips> scores = {};
    if constexpr (kHoldsQueries) {
      add_product<kHeadSize>(scores, queries, rows_of<kRight>(shared.k[stage]));
    } else {
      add_shared_product<kHeadSize>(scores, rows_of<kLeft>(shared.q, first_row), rows_of<kRight>(shared.k[stage]));
    }
    if constexpr (kStages == 1) {
      finish_block_copies();
      ask_for_next(0);
    }

    // Every branch comes first, so that the exponentials can run between the products.
    UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      strips[strip].score(scores[strip], strips[strip].look_up<kTileKeys>(step));
      strips[strip].survey(scores[strip]);
      strips[strip].rescale(out[strip]);
    }
    UNROLL
    for (int strip = 0; strip < kStrips; ++strip) strips[strip].exponentiate(scores[strip], step);
    add_product<kTileKeys>(out, rows_of(scores), columns_of(shared.v[stage]));
    finish_block_copies();
  }

  UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    strips[strip].conclude();
    strips[strip].store(out[strip], first_channel);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    forward_portable(const __grid_constant__ Attention call) {
  Shared& shared = shared_memory<Shared>();
  Tile tile = uniform(locate<false, kTileQueries>(call, blockIdx.x));
  if (!has_rows<false>(tile)) return;
  // Only packing has negative numbers. Unless told so, older cards keep the signs in registers that they cannot spare.
  if constexpr (__CUDA_ARCH__ < 900 && !kPacked) tile.head &= 0x7fffffff, tile.sequence.index &= 0x7fffffff;
  head_rows<false>(call, tile.sequence, tile.head).scoring.copy_to(shared.q, tile.first_row);
  NO_UNROLL
  for (int first = 0; first < kValueSize; first += kValueColumns) attend(call, shared, tile, first);
}
