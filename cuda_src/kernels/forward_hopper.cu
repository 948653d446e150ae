// The forward pass on Hopper: one persistent block per SM, wgmma for the products and TMA for the loads.
//
// Warps. In the first warpgroup, one warp finds the tiles, mails them to all others and loads Q; two load K and V.
// Each further warpgroup owns 64 queries of the tile. They take turns on the tensor cores: in its turn, a warpgroup
// multiplies Q with one key tile and the weights of the one before with V, and then it computes the new weights.
// Small pages and fp8 are loaded row by row, which outlasts a step: then a second warpgroup gives each stage a warp.
//
// Shared memory. A ring each for Q, K and V. An outbox for each warp's output, if there is room.
//
// Barriers. A stage is filled when its bytes have landed, and free when every warp that reads it has released it.
#include "attention/forward.cuh"
#include "attention/page_loads.cuh"
#include "attention/persistent.cuh"
#include "ptx/grid.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumers = kTileQueries / kWarpgroupRows;
constexpr int kLoaderWarps = kWarpsPerRing > 1 ? 8 : 4;
static_assert(kThreads == 32 * kLoaderWarps + kConsumers * kWarpgroupThreads);
static_assert(kWarpsPerRing == 1 || kWarpsPerRing == kStages);

using KeyWalk = Walk<false, kTileQueries, kTileKeys>;

struct Shared {
  SwizzledTile<Element, kTileQueries, kHeadSize> q[kQueryStages];
  SwizzledTile<Element, kTileKeys, kHeadSize> k[kStages];
  SwizzledTile<Element, kTileKeys, kValueSize> v[kStages];
  Outboxes<4 * kConsumers> outboxes;
  RingBarriers<kQueryStages> q_barriers;
  RingBarriers<kStages> k_barriers, v_barriers;
  Mailbox::Storage mailbox;
};
static_assert(sizeof(Shared) <= kSharedBytes);

template <class Stage>
DEVICE void load_key_tiles(const Attention& call, Mailbox mailbox, const Tensor& tensor, const RowMap& map,
                           Stage (&stages)[kStages], Ring<kStages> ring, int warp, bool asks) {
  while (mailbox.has_next()) {
    const Tile tile = mailbox.take();
    const TensorRows keys = key_rows(tile.with_head(kv_head_of(call, tile.head)));
    KeyWalk walk(call, tile);
    if (asks && kLoadsRows) mailbox.ask_for_next();  // checking so many pages takes the next tile long
    NO_UNROLL
    do {
      const Step step = walk.next();
      if (asks && !kLoadsRows && !walk.more()) mailbox.ask_for_next();
      if (kWarpsPerRing > 1 && ring.stage() != warp % kWarpsPerRing) {
        // Another warp fills this stage.
      } else if constexpr (kIsCached) {
        const PageLoad pages(call, tensor, cached_keys(call, tile), step.first_column);
        ring.wait_until_free();
        pages.load(stages[ring.stage()], map, ring.filled());
      } else {
        ring.wait_until_free();
        if (elect_one()) {
          ring.filled().arrive_and_expect(sizeof(Stage));
          keys.load(stages[ring.stage()], map, step.first_column, ring.filled());
        }
      }
      ring.advance();
    } while (walk.more());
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

DEVICE void attend(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  const int warpgroup = warp / 4;
  Mailbox mailbox(shared.mailbox);
  Ring<kQueryStages> q(shared.q_barriers);
  Ring<kStages> k(shared.k_barriers), v(shared.v_barriers);
  const Turns<kConsumers> turns(warpgroup);
  Fragment<kTileKeys> scores;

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
      if (!walk.more()) q.release();
    };
    const Step first_step = next_or_outside(walk);  // with no step, all is hidden, even a NaN bias past `q_lens`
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
      start_next_tile();
      finish_products<0>(scores);
      continue;
    }

    const Real key_scale = scale_of(call.k_scale, kv_head_of(call, tile.head));
    if constexpr (kIsQuantized) scores.scale_rows({key_scale, key_scale});
    strip.weigh<true>(scores, first_step);
    RoundedFragment<kTileKeys> weights = rounded(scores);
    Fragment<kValueSize> out = {};
    auto start_out = [&] {
      v.wait_until_filled();
      start_adding_product(out, weights, columns_of(shared.v[v.stage()]));
    };

    NO_UNROLL
    while (walk.more()) {
      const auto step = strip.look_up<kTileKeys>(walk.next());
      k.wait_until_filled();
      turns.wait();
      start_scores();
      start_out();
      turns.pass();
      finish_products<1>(scores);
      release_inputs();
      if constexpr (kIsQuantized) scores.scale_rows({key_scale, key_scale});
      strip.weigh(scores, step);
      pin(scores);
      finish_products<0>(out);
      v.release();
      weights = rounded(scores);
      strip.rescale(out);
    }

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
    shared.mailbox.initialize(4 * kConsumers + 2 * kWarpsPerRing);
    shared.q_barriers.initialize(1, 4 * kConsumers);
    shared.k_barriers.initialize(1, 4 * kConsumers);
    shared.v_barriers.initialize(1, 4 * kConsumers);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kLoaderWarps) {
    shrink_registers<kLoaderRegisters>();
    Mailbox mailbox(shared.mailbox);
    if (warp == 0) {
      find_tiles_and_load_queries(params, shared);
    } else if (warp <= kWarpsPerRing) {
      load_key_tiles(params.call, mailbox, params.call.k, params.k, shared.k, Ring(shared.k_barriers), warp,
                     warp == 1 || kWarpsPerRing == 1);
    } else if (warp <= 2 * kWarpsPerRing) {
      load_key_tiles(params.call, mailbox, params.call.v, params.v, shared.v, Ring(shared.v_barriers), warp, false);
    }
  } else {
    grow_registers<kConsumerRegisters>();
    attend(params, shared, warp - kLoaderWarps);
  }
}
