// The forward pass on Hopper: one persistent block per SM, wgmma for the products and TMA for the loads.
//
// Warps. The first finds the tiles, mails them to all others and loads Q. Then come the feeding and the finishing warps
// of attention/key_feed.cuh. K and V have a feeding warp each, unless two finishing warps leave room for only one in
// the first warpgroup; four finishing warps get a warpgroup of their own. Each further warpgroup owns 64 queries of the
// tile. They take turns on the tensor cores: in its turn, a warpgroup multiplies Q with one key tile and the weights of
// the one before with V, and then it computes the new weights.
//
// Shared memory. A ring each for Q, K and V. An outbox for each warp's output, if there is room.
//
// Barriers. A stage is filled when its bytes are ready, and free when every warp that reads it has released it.
#include "attention/forward.cuh"
#include "attention/key_feed.cuh"
#include "ptx/grid.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumers = kTileQueries / kWarpgroupRows;
constexpr int kLoaderWarps = kWideningWarps == 2 ? 8 : 4, kFeedingWarps = kWideningWarps == 1 ? 1 : 2;
static_assert(kThreads == 32 * kLoaderWarps + kConsumers * kWarpgroupThreads);
static_assert(kFeedingWarps == 2 || (kIsCached && !kLoadsRows));

// Releasing K and Q holds up the exponentials, unless it waits to go under them. A single stage, the widening of fp8
// and dropout's long steps cannot spare that time.
constexpr bool kReleasesEarly = kQueryStages == 1 || kIsQuantized || kHasDropout;

struct Shared {
  SwizzledTile<Factor, kTileQueries, kHeadSize> q[kQueryStages];
  SwizzledTile<Factor, kTileKeys, kHeadSize> k[kStages];
  SwizzledTile<Factor, kTileKeys, kValueSize> v[kStages];
  Outboxes<4 * kConsumers> outboxes;
  RingBarriers<kQueryStages> q_barriers;
  KeyBarriers k_barriers, v_barriers;
  Mailbox::Storage mailbox;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The work of all loading warps but the first.
DEVICE void bring_keys_and_values(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  const Mailbox mailbox(shared.mailbox);
  const Feed<kHeadSize> k = {call.k, params.k, shared.k, shared.k_barriers};
  const Feed<kValueSize> v = {call.v, params.v, shared.v, shared.v_barriers};
  const int finishing = warp - (kLoaderWarps - kFinishingWarps);
  if (warp == 1) {
    kFeedingWarps == 1 ? load_key_tiles(call, mailbox, true, k, v) : load_key_tiles(call, mailbox, true, k);
  } else if (warp == kFeedingWarps) {
    load_key_tiles(call, mailbox, false, v);
  } else if (finishing >= 0 && !kIsQuantized) {
    finish_key_tiles(call, mailbox, 0, k, v);
  } else if (finishing >= kWideningWarps) {
    finish_key_tiles(call, mailbox, finishing - kWideningWarps, v);
  } else if (finishing >= 0) {
    finish_key_tiles(call, mailbox, finishing, k);
  }
}

DEVICE void find_tiles_and_load_queries(const HopperParams& params, Shared& shared) {
  Ring<kQueryStages> q(shared.q_barriers);
  Mailbox(shared.mailbox).serve<false, kTileQueries>(params.call, [&](const Tile& tile) {
    if (kQueryStages == 1 && elect_one()) query_rows(tile).prefetch(shared.q[0], params.q, tile.first_row);
    q.wait_until_free();
    if (elect_one()) {
      q.filled().arrive_and_expect(sizeof(shared.q[0]));
      query_rows(tile).load(shared.q[q.stage()], params.q, tile.first_row, q.filled());
    }
    q.advance();
  });
}

// For an fp8 cache. Each warp converts its own strip.
DEVICE void convert_queries(SwizzledTile<Factor, kTileQueries, kHeadSize>& stage, int warp, float key_scale,
                            Real (&scales)[2]) {
  auto& queries = reinterpret_cast<SwizzledTile<Element, kTileQueries, kHeadSize>&>(stage);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = warp * kStripRows + row_of(half);
    scales[half] = convert_query(queries, row, key_scale, [&](int channel, Vector<u32, 4> pairs) {
      *reinterpret_cast<Vector<u32, 4>*>(stage.at(row, channel)) = pairs;
    });
  }
  fence_async_proxy();
  named_barrier_wait(1 + kConsumers + warp / 4, kWarpgroupThreads);
}

DEVICE void attend(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  const int warpgroup = warp / 4;
  Mailbox mailbox(shared.mailbox);
  Ring<kQueryStages> q(shared.q_barriers);
  Ring<kStages> k(shared.k_barriers), v(shared.v_barriers);
  const Turns<kConsumers> turns(warpgroup);
  Fragment<kTileKeys> scores;
  Real query_scales[2];  // what the scores over an fp8 cache lack

  auto start_scores = [&] {
    start_product<kHeadSize>(scores, rows_of(shared.q[q.stage()], warpgroup * kWarpgroupRows),
                             rows_of(shared.k[k.stage()]));
  };

  // With no tile left this multiplies leftovers, because ptxas serialises products that are started conditionally.
  bool has_tile;
  auto start_next_tile = [&] {
    has_tile = mailbox.has_next();
    if (has_tile) {
      q.wait_until_filled();
      const Real key_scale = scale_of(call.k_scale, kv_head_of(call, mailbox.peek().head));
      if constexpr (kIsQuantized) convert_queries(shared.q[q.stage()], warp, key_scale, query_scales);
      k.wait_until_filled();
    }
    start_scores();
  };

  start_next_tile();
  finish_products<0>(scores);
  while (has_tile) {
    const Tile tile = mailbox.take(), own = tile.from_row(warp * kStripRows);
    KeyWalk walk(call, tile);
    ForwardStrip strip(call, own);
    auto release_inputs = [&] {
      k.release();
      if (kReleasesEarly && !walk.more()) q.release();
    };
    auto lacks_page = [&] { return kIsPaged && shared.k_barriers.lacks_page[k.stage()]; };
    Step first_step = next_or_outside(walk);  // with no step, all is hidden, even a NaN bias past `q_lens`
    first_step.partial |= lacks_page();
    release_inputs();

    // A warpgroup with no rows only keeps in step, and leaves the tensor cores to the others.
    const int first_row = tile.first_row + warpgroup * kWarpgroupRows;
    if (first_row + kWarpgroupRows <= 0 || first_row >= tile.sequence.queries.rows) {
      for (bool last = false; !last; v.release()) {
        last = !walk.more();
        if (!last) {
          walk.next();
          k.wait_until_filled();
          release_inputs();
        }
        turns.wait();
        turns.pass();
        v.wait_until_filled();
      }
      if (!kReleasesEarly) q.release();
      start_next_tile();
      finish_products<0>(scores);
      continue;
    }

    // Nor does it weigh the first steps of a tall tile, whose keys only later warpgroups may see.
    const int stop = columns_in_window<false>(call, tile.sequence, first_row + kWarpgroupRows - 1).stop;
    while (kTileQueries > kTileKeys && first_step.first_column >= stop && walk.more()) {
      first_step = walk.next();
      k.wait_until_filled();
      turns.wait();
      start_scores();
      turns.pass();
      v.wait_until_filled();
      v.release();
      first_step.partial |= lacks_page();
      finish_products<0>(scores);
      release_inputs();
    }

    if constexpr (kIsQuantized && kChangesScores) scores.scale_rows(query_scales);
    if constexpr (kIsQuantized && !kChangesScores) strip.absorb(query_scales);
    strip.weigh<true>(scores, first_step);
    RoundedFragment<kTileKeys> weights = rounded<Factor>(scores);
    Fragment<kValueSize> out = {};
    const Interval common_keys = strip.common_keys();
    auto start_out = [&] {
      v.wait_until_filled();
      start_adding_product(out, weights, columns_of(shared.v[v.stage()]));
    };

    NO_UNROLL
    while (walk.more()) {
      auto found = strip.look_up<kTileKeys>(walk.next());
      k.wait_until_filled();
      turns.wait();
      start_scores();
      start_out();
      turns.pass();
      found.step.partial |= lacks_page();
      finish_products<1>(scores);
      if constexpr (kReleasesEarly) release_inputs();
      if constexpr (kIsQuantized && kChangesScores) scores.scale_rows(query_scales);
      // Dropout leaves no registers to keep the scores for a second attempt.
      if constexpr (kHasDropout) {
        strip.weigh(scores, found);
        pin(scores);
      } else {
        strip.score(scores, found, common_keys);
      }
      finish_products<0>(out);
      v.release();
      if constexpr (!kReleasesEarly) release_inputs();
      if constexpr (kHasDropout) {
        weights = rounded<Factor>(scores);
        strip.rescale(out);
      } else {
        strip.venture(scores, out, [&](const Fragment<kTileKeys>& exact) {
          weights = rounded<Factor>(exact);
          pin(weights);
        });
      }
    }
    if constexpr (!kReleasesEarly) q.release();

    // The next tile's first product runs under this tile's stores, if its Q has a place of its own.
    turns.wait();
    start_out();
    if constexpr (kQueryStages > 1) start_next_tile();
    turns.pass();
    strip.conclude(scale_of(call.v_scale, kv_head_of(call, tile.head)));
    finish_products<(kQueryStages > 1)>(out);
    v.release();
    strip.normalize(out);
    shared.outboxes.store<false>(warp, call.out, params.result, own, out);
    if constexpr (kQueryStages == 1) start_next_tile();
    finish_products<0>(scores);
  }
  bulk_wait_read<0>();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) forward_hopper(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.mailbox.initialize(4 * kConsumers + kFeedingWarps + kFinishingWarps);
    shared.q_barriers.initialize(1, 4 * kConsumers);
    shared.k_barriers.initialize(4 * kConsumers);
    shared.v_barriers.initialize(4 * kConsumers);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kLoaderWarps) {
    if constexpr (kConsumers > 1) shrink_registers<kLoaderRegisters>();
    if (warp == 0) {
      find_tiles_and_load_queries(params, shared);
    } else {
      bring_keys_and_values(params, shared, warp);
    }
  } else {
    if constexpr (kConsumers > 1) grow_registers<kConsumerRegisters>();
    attend(params, shared, warp - kLoaderWarps);
  }
}
