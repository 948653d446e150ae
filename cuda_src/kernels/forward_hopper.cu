// The forward pass on Hopper: one persistent block per SM, wgmma for the products and TMA for the loads.
//
// Warps. The first finds the tiles, mails them to all others and loads Q. The next two load K and V through the copy
// engine. Where a cache is fp8 or must go row by row, the whole first warpgroup does all of that, or a second one
// takes over K and the finding. Each further warpgroup owns 64 queries of the tile. They take turns on the tensor
// cores: in its turn, a warpgroup multiplies Q with one key tile and the weights of the one before with V, and then it
// computes the new weights.
//
// Shared memory. A ring each for Q, K and V. An outbox for each warp's output, if there is room. For an fp8 cache,
// a place where one step's rows land.
//
// Barriers. A stage is filled when its bytes are ready, and free when every warp that reads it has released it. K and V
// share theirs if one warpgroup loads both. A warp that has the copy engine bring its fp8 has a barrier for that.
#include "attention/box_feed.cuh"
#include "attention/forward.cuh"
#include "attention/row_feed.cuh"
#include "attention/widening.cuh"
#include "ptx/grid.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumers = kTileQueries / kWarpgroupRows, kLoaderWarps = 4 * kLoaders;
static_assert(kThreads == (kLoaders + kConsumers) * kWarpgroupThreads);

constexpr bool kSharesRing = kLoadsRows && kLoaders == 1;

// Releasing K and Q holds up the exponentials, unless it waits to go under them. A single stage of Q, K's own ring when
// it is filled row by row, and dropout's long steps cannot spare that time.
constexpr bool kReleasesEarly = kQueryStages == 1 || kLoaders == 2 || kHasDropout;

// Converting Q takes too long for a turn.
constexpr bool kPreparesEarly = kIsQuantized && kQueryStages > 1;

// Scores over an fp8 cache lack a factor. The softmax can take it on, unless an option needs them whole.
constexpr bool kScalesScores = kIsQuantized && kChangesScores;

struct Shared {
  SwizzledTile<Factor, kTileQueries, kHeadSize> q[kQueryStages];
  KeyStages<kHeadSize> k;
  KeyStages<kValueSize> v;
  Outboxes<4 * kConsumers> outboxes;
  RingBarriers<kQueryStages> q_barriers;
  KeyBarriers k_barriers, v_barriers;
  Mailbox::Storage mailbox;
  alignas(Landing) Maybe<kIsQuantized, Landing> landing;  // `RowSource` needs the alignment even if it is absent
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Calls `posted(tile)` after each.
template <class Posted>
DEVICE void find_tiles(const HopperParams& params, Shared& shared, Posted posted) {
  Mailbox(shared.mailbox).serve<false, kTileQueries>(params.call, [&](const Tile& tile) {
    if (kQueryStages == 1 && elect_one()) query_rows(tile).prefetch(shared.q[0], params.q, tile.first_row);
    posted(tile);
  });
}

DEVICE void load_queries(const HopperParams& params, Shared& shared, Ring<kQueryStages>& q, const Tile& tile) {
  q.wait_until_free();
  if (elect_one()) {
    q.filled().arrive_and_expect(sizeof(shared.q[0]));
    query_rows(tile).load(shared.q[q.stage()], params.q, tile.first_row, q.filled());
  }
  q.advance();
}

DEVICE void load_boxes(const HopperParams& params, Shared& shared, int warp) {
  const Mailbox mailbox(shared.mailbox);
  if (warp == 0) {
    Ring<kQueryStages> q(shared.q_barriers);
    find_tiles(params, shared, [&](const Tile& tile) { load_queries(params, shared, q, tile); });
  } else if (warp == 1) {
    feed_boxes<kHeadSize>(params.call, mailbox, params.k, shared.k, shared.k_barriers, true);
  } else if (warp == 2) {
    feed_boxes<kValueSize>(params.call, mailbox, params.v, shared.v, shared.v_barriers, false);
  }
}

// K is a step ahead of V, so its first warp can find the next tile sooner. V's has the time to wait for Q's stage.
template <bool kKeys, bool kValues>
DEVICE void load_rows(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  Mailbox mailbox(shared.mailbox);
  KeyBarriers& barriers = kKeys ? shared.k_barriers : shared.v_barriers;
  Ring<kStages> ring(barriers);
  Landing& landing = *shared.landing;
  LoadingWarp loading = {call, warp, landing, Ring<1>(landing.arrivals[4 * kKeys + warp]), {landing, shared.k[0]}};
  const RowFeed<kHeadSize, 0> k(loading, {call.k, params.k_steps, params.k}, shared.k);
  const RowFeed<kValueSize, kRowPieces<kHeadSize>> v(loading, {call.v, params.v_steps, params.v}, shared.v);
  auto load = [&](const Tile& tile) {
    loading.own.renew();
    const RowFinder finder(call, tile, loading.own.row);
    if constexpr (!kKeys) feed_rows(finder, ring, barriers, false, warp, v);
    if constexpr (!kValues) feed_rows(finder, ring, barriers, true, warp, k);
    if constexpr (kKeys && kValues) feed_rows(finder, ring, barriers, true, warp, k, v);
  };
  if (kKeys && warp == 0) {
    Ring<kQueryStages> q(shared.q_barriers);
    find_tiles(params, shared, [&](const Tile& tile) {
      if constexpr (kValues) load_queries(params, shared, q, tile);
      load(tile);
      mailbox.ask_for_next();
    });
  } else {
    while (mailbox.has_next()) {
      Ring<kQueryStages> q(shared.q_barriers, mailbox.ring());
      const Tile tile = mailbox.take();
      if (!kKeys && warp == 0) load_queries(params, shared, q, tile);
      load(tile);
    }
  }
}

// For an fp8 cache. Each warp converts its own strip, and writes back the channels that it does not hold.
DEVICE void convert_queries(SwizzledTile<Factor, kTileQueries, kHeadSize>& stage, int warp, float key_scale,
                            Real (&scales)[2], RoundedFragment<kHeadSize>& strip) {
  const u32 own = shared_address(stage.at(warp * kStripRows + lane_index() % 16, lane_index() / 16 * 8));
  UNROLL
  for (int step = 0; step < kHeadSize / 16; ++step)
    load_matrices<false>(strip.steps[step], stage.moved(own, 0, 16 * step));
  UNROLL
  for (int half = 0; half < 2; ++half) {
    auto pair_at = [&](int index) -> u32& { return strip.steps[index / 2][index % 2 * 2 + half]; };
    scales[half] = convert_query<Element, kHeadSize / 8>(key_scale, pair_at);
  }
  UNROLL
  for (int step = kHeldChannels / 16; step < kHeadSize / 16; ++step)
    store_matrices(stage.moved(own, 0, 16 * step), strip.steps[step]);
  fence_async_proxy();
  named_barrier_wait(1 + kConsumers + warp / 4, kWarpgroupThreads);
}

DEVICE void attend(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  const int warpgroup = warp / 4;
  Mailbox mailbox(shared.mailbox);
  Ring<kQueryStages> q(shared.q_barriers);
  Ring<kStages> k(shared.k_barriers), v(kSharesRing ? shared.k_barriers : shared.v_barriers);
  const Turns<kConsumers> turns(warpgroup);
  Fragment<kTileKeys> scores;
  Real query_scales[2];             // what the scores over an fp8 cache lack
  RoundedFragment<kHeadSize> held;  // Q, of which only `kHeldChannels` stay in registers

  auto start_scores = [&] {
    const auto queries = rows_of(shared.q[q.stage()], warpgroup * kWarpgroupRows);
    start_product<kHeadSize, kHeldChannels>(scores, queries, rows_of(shared.k[k.stage()]), held.steps);
  };
  auto wait_for_values = [&] {
    if constexpr (!kSharesRing) v.wait_until_filled();
  };

  bool has_tile;
  auto prepare_next_tile = [&] {
    has_tile = mailbox.has_next();
    if (!has_tile) return;
    const Real key_scale = scale_of(call.k_scale, kv_head_of(call, mailbox.peek().head));
    q.wait_until_filled();
    if constexpr (kIsQuantized) convert_queries(shared.q[q.stage()], warp, key_scale, query_scales, held);
  };

  // With no tile left this multiplies leftovers, because ptxas serialises products that are started conditionally.
  auto start_next_tile = [&](bool is_prepared = false) {
    if (!is_prepared) prepare_next_tile();
    if (has_tile) k.wait_until_filled();
    start_scores();
  };

  start_next_tile();
  finish_products<0>(scores);
  while (has_tile) {
    const Tile tile = mailbox.take(), own = tile.from_row(warp * kStripRows);
    KeyWalk walk(call, tile);
    ForwardStrip strip(call, own);
    auto release_inputs = [&] {
      kSharesRing ? k.advance() : k.release();
      if (kReleasesEarly && !walk.more()) q.release();
    };
    auto lacks_page = [&] { return shared.k_barriers.lacks_page(k.stage()); };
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
        wait_for_values();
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
      wait_for_values();
      v.release();
      first_step.partial |= lacks_page();
      finish_products<0>(scores);
      release_inputs();
    }

    if constexpr (kScalesScores) scores.scale_rows(query_scales);
    if constexpr (kIsQuantized && !kScalesScores) strip.absorb(query_scales);
    strip.weigh<true>(scores, first_step);
    RoundedFragment<kTileKeys> weights = rounded<Factor>(scores);
    Fragment<kValueSize> out = {};
    const Interval common_keys = strip.common_keys();
    auto start_out = [&] {
      wait_for_values();
      start_adding_product(out, weights, columns_of(shared.v[v.stage()]));
    };

    // The softmax can start while the warpgroup's own product with V runs.
    auto take_scores_first = [&] {
      auto found = strip.look_up<kTileKeys>(walk.next());
      k.wait_until_filled();
      turns.wait();
      start_scores();
      start_out();
      turns.pass();
      found.step.partial |= lacks_page();
      finish_products<1>(scores);
      if constexpr (kReleasesEarly) release_inputs();
      if constexpr (kScalesScores) scores.scale_rows(query_scales);
      auto finish_out = [&] {
        finish_products<0>(out);
        v.release();
        if constexpr (!kReleasesEarly) release_inputs();
      };
      if constexpr (kHasDropout) {  // It leaves no registers to keep the scores for a second attempt.
        strip.weigh(scores, found);
        pin(scores);
        finish_out();
        weights = rounded<Factor>(scores);
        strip.rescale(out);
      } else {
        auto wait = [&](Real(&early_sums)[2]) {
          if constexpr (kEarlyKeys > 0) compute_first(early_sums);
          finish_out();
        };
        strip.score(scores, found, common_keys);
        strip.venture<kEarlyKeys>(scores, out, wait, [&](const Fragment<kTileKeys>& exact) {
          weights = rounded<Factor>(exact);
          pin(weights);
        });
      }
    };

    // Scores and weights never need registers at once. A wait at the start of a turn would idle the tensor cores, so
    // K is awaited under the product with V, and the next V at the end of the step.
    auto take_values_first = [&] {
      auto found = strip.look_up<kTileKeys>(walk.next());
      turns.wait();
      start_adding_product(out, weights, columns_of(shared.v[v.stage()]));
      k.wait_until_filled();
      found.step.partial |= lacks_page();
      finish_products<0>(out);
      start_scores();
      turns.pass();
      v.release();
      finish_products<0>(scores);
      release_inputs();
      if constexpr (kScalesScores) scores.scale_rows(query_scales);
      strip.survey(scores, found, common_keys);
      strip.rescale(out);
      strip.exponentiate(scores, found);
      weights = rounded<Factor>(scores);
      pin(weights);
      wait_for_values();
    };

    if constexpr (kValuesFirst) wait_for_values();
    NO_UNROLL
    while (walk.more()) kValuesFirst ? take_values_first() : take_scores_first();
    if constexpr (!kReleasesEarly) q.release();

    // The next tile's first product runs under this tile's stores, if its Q has a place of its own.
    if constexpr (kPreparesEarly) prepare_next_tile();
    turns.wait();
    start_out();
    if constexpr (kQueryStages > 1) start_next_tile(kPreparesEarly);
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
    shared.mailbox.initialize(4 * kConsumers + (kLoadsRows ? kLoaderWarps - 1 : 2));
    shared.q_barriers.initialize(1, 4 * kConsumers);
    shared.k_barriers.initialize(4 * kConsumers);
    shared.v_barriers.initialize(4 * kConsumers);
    if constexpr (kLandsBoxes) (*shared.landing).initialize();
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kLoaderWarps) {
    if constexpr (kConsumers > 1) shrink_registers<kLoaderRegisters>();
    if constexpr (!kLoadsRows) {
      load_boxes(params, shared, warp);
    } else if (warp < 4) {
      load_rows<kSharesRing, true>(params, shared, warp);
    } else {
      load_rows<true, false>(params, shared, warp - 4);
    }
  } else {
    if constexpr (kConsumers > 1) grow_registers<kConsumerRegisters>();
    attend(params, shared, warp - kLoaderWarps);
  }
}
