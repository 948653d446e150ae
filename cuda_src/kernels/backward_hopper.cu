// The backward pass on Hopper: one persistent block per SM, which owns a tile of rows and streams the columns.
//
// The algebra is symmetric. With `kKeyRows` the block owns K and V, streams Q and dO, and sums dk or dv or both in its
// registers; otherwise it owns Q and dO, streams K and V, and sums dq. Q and K are the `scoring` tiles, dO and V the
// `weighing` ones. With `kAddsDq` a block that owns keys also adds its share of dq to global sums, so that a single
// launch does all, in five products instead of seven. A launch that owns queries finds their statistics itself, and so
// comes before those that stream them.
//
// Warps. In the first warpgroup, one warp finds the tiles, mails them to all others and loads the rows; one loads the
// columns, one sees to the queries' statistics, and one adds dq to the sums. Each of two further warpgroups owns 64
// rows.
//
// Shared memory. A ring each for the rows and the columns. For dq, two tiles of score gradients, used in turn, and a
// ring for the shares on their way out. An outbox for each warp's results, if there is room.
//
// Barriers. The rings' are as in the forward pass. The two warpgroups take turns, so that the arithmetic of one runs
// under the products of the other. The second multiplies all of a step's dq, since its turn comes when the score
// gradients of both are written.
#include "attention/column_statistics.cuh"
#include "attention/dq_sums.cuh"
#include "attention/persistent.cuh"
#include "attention/statistics.cuh"
#include "ptx/grid.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumerWarps = 8, kTileRows = 128;
static_assert(kThreads == kWarpgroupThreads + 32 * kConsumerWarps);
static_assert(kKeyRows || !(kSumsDv || kAddsDq || kReadsAhead));
static_assert(kSumsScoring || !kOverlaps);

constexpr int kDqShares = kAddsDq ? kTileColumns / kWarpgroupRows : 1;  // a step's, each of 64 queries
static_assert(!kAddsDq || kTileColumns % kWarpgroupRows == 0);

using ColumnWalk = Walk<kKeyRows, kTileRows, kTileColumns>;

struct Columns {
  SwizzledTile<Element, kTileColumns, kHeadSize> scoring;
  SwizzledTile<Element, kTileColumns, kValueSize> weighing;
};

struct Shared {
  Columns columns[kStages];
  SwizzledTile<Element, kTileRows, kHeadSize> scoring_rows[kRowStages];
  Maybe<kSumsScoring, SwizzledTile<Element, kTileRows, kValueSize>[kRowStages]> weighing_rows;
  Maybe<kAddsDq, SwizzledTile<Element, kTileRows, kTileColumns>[2]> gradients;
  Outboxes<kConsumerWarps> outboxes;
  Maybe<kAddsDq, LaneSums[kDqShares][4][kHeadSize / 8][32]> dq;
  Maybe<kKeyRows, ColumnStatistics<kTileColumns>[kStages]> statistics;
  RingBarriers<kRowStages> row_barriers;
  RingBarriers<kStages> column_barriers;
  RingBarriers<kDqShares> dq_barriers;
  Mailbox::Storage mailbox;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The tile in another head. Unless it is pinned, the heads share what follows from it, which takes registers to keep.
DEVICE Tile afresh(const Tile& tile, int head) {
  u32 first_row = tile.first_row;
  pin(first_row);
  return {tile.sequence, head, int(first_row)};
}

// Calls visit(tile, first_column) for each step of the block, with the tile's head set to that step's query head.
template <class Visit>
DEVICE void for_each_step(const Attention& call, Mailbox mailbox, bool asks, Visit visit) {
  while (mailbox.has_next()) {
    const Tile tile = mailbox.take();
    const Interval heads = query_heads_of<kKeyRows>(call, tile);
    for (int head = heads.start; head < heads.stop; ++head) {
      const Tile of_head = afresh(tile, head);
      NO_UNROLL
      for (ColumnWalk walk(call, of_head); walk.more();) visit(of_head, walk.next().first_column);
    }
    if (asks) mailbox.ask_for_next();
  }
}

DEVICE void find_tiles_and_load_rows(const HopperParams& params, Shared& shared) {
  const RowMap &scoring = kKeyRows ? params.k : params.q, &weighing = kKeyRows ? params.v : params.dout;
  Ring<kRowStages> ring(shared.row_barriers);
  Mailbox(shared.mailbox).serve<kKeyRows, kTileRows>(params.call, [&](const Tile& tile) {
    const TensorRows source =
        kKeyRows ? key_rows(tile.with_head(own_head_of<true>(params.call, tile))) : query_rows(tile);
    auto& scoring_rows = shared.scoring_rows[ring.stage()];
    auto& weighing_rows = shared.weighing_rows[ring.stage()];
    if (kRowStages == 1 && elect_one()) {
      source.prefetch(scoring_rows, scoring, tile.first_row);
      if constexpr (kSumsScoring) source.prefetch(weighing_rows, weighing, tile.first_row);
    }
    ring.wait_until_free();
    if (elect_one()) {
      ring.filled().arrive_and_expect(sizeof(scoring_rows) + kSumsScoring * sizeof(weighing_rows));
      source.load(scoring_rows, scoring, tile.first_row, ring.filled());
      if constexpr (kSumsScoring) source.load(weighing_rows, weighing, tile.first_row, ring.filled());
    }
    ring.advance();
  });
}

DEVICE void load_columns(const HopperParams& params, Shared& shared) {
  const Attention& call = params.call;
  Ring<kStages> ring(shared.column_barriers);
  for_each_step(call, Mailbox(shared.mailbox), true, [&](const Tile& tile, int first) {
    const TensorRows source = kKeyRows ? query_rows(tile) : key_rows(tile.with_head(kv_head_of(call, tile.head)));
    ring.wait_until_free();
    if (elect_one()) {
      ring.filled().arrive_and_expect(sizeof(Columns));
      source.load(shared.columns[ring.stage()].scoring, kKeyRows ? params.q : params.k, first, ring.filled());
      source.load(shared.columns[ring.stage()].weighing, kKeyRows ? params.dout : params.v, first, ring.filled());
    }
    ring.advance();
  });
}

DEVICE void load_statistics(const Attention& call, Shared& shared) {
  Ring<kStages> ring(shared.column_barriers);
  for_each_step(call, Mailbox(shared.mailbox), false, [&](const Tile& tile, int first) {
    ring.wait_until_free();
    NO_UNROLL
    for (int index = 0; index < 2 * kTileColumns; index += 32) {
      shared.statistics[ring.stage()].start_copy(call, tile, first, index + lane_index());
    }
    cp_async_commit();
    cp_async_wait<0>();
    ring.filled().arrive();
    ring.advance();
  });
}

// A tile is mailed some steps before it starts, which is time enough for what `find_statistics` reads to reach L2.
DEVICE void prefetch_for_statistics(const HopperParams& params, Shared& shared) {
  for (Mailbox mailbox(shared.mailbox); mailbox.has_next(); __syncwarp()) {
    const Tile tile = mailbox.take();
    const Side& queries = tile.sequence.queries;
    if (elect_one()) query_rows(tile).prefetch(shared.weighing_rows[0], params.other, tile.first_row);
    const int query = tile.first_row + lane_index() * (kTileRows / 32);
    if (u32(query) < u32(queries.length))
      prefetch_to_l2(&row_value(params.call, params.call.lse, tile, queries.begin + query));
  }
}

// The fence and the wait take hundreds of cycles, which the warps that feed the tensor cores cannot spare.
DEVICE void add_dq(const Attention& call, Shared& shared) {
  Ring<kDqShares> ring(shared.dq_barriers);
  for_each_step(call, Mailbox(shared.mailbox), false, [&](const Tile& tile, int first) {
    NO_UNROLL
    for (int query = first; query < first + kTileColumns; query += kWarpgroupRows, ring.release()) {
      const int strips = ceil_div(min(tile.sequence.queries.length - query, kWarpgroupRows), kStripRows);
      auto& share = shared.dq[ring.stage()];
      ring.wait_until_filled();
      if (strips > 0 && elect_one()) {
        fence_async_proxy();
        bulk_add(dq_sums_of(call, {tile.sequence, tile.head, query})->values, share[0][0][0].values,
                 strips * sizeof(share[0]));
        bulk_commit();
        bulk_wait_read<0>();
      }
    }
  });
}

// One warp's part in the product that gives a step's dq.
class DqProduct {
 public:
  DEVICE DqProduct(Shared& shared, int warp) : shared_(shared), ring_(shared.dq_barriers), warp_(warp) {}

  DEVICE void put(const RoundedFragment<kTileColumns>& gradients) {
    turn_ ^= 1;
    store_shared(shared_.gradients[turn_], warp_, gradients);
    fence_async_proxy();
  }

  DEVICE void start(Fragment<kHeadSize> (&dq)[kDqShares], const SwizzledTile<Element, kTileRows, kHeadSize>& keys) {
    UNROLL
    for (int share = 0; share < kDqShares; ++share)
      start_product<kTileRows>(dq[share], columns_of(shared_.gradients[turn_], share * kWarpgroupRows),
                               columns_of(keys));
  }

  // `kLater` products have been started since this share's.
  template <int kLater>
  DEVICE void hand_over(Fragment<kHeadSize>& share) {
    ring_.wait_until_free();
    finish_products<kLater>(share);
    UNROLL
    for (int eighth = 0; eighth < kHeadSize / 8; ++eighth)
      shared_.dq[ring_.stage()][warp_ % 4][eighth][lane_index()] = lane_sums(share, eighth);
    __syncwarp();
    if (lane_index() == 0) ring_.filled().arrive();
    ring_.advance();
  }

 private:
  Shared& shared_;
  Ring<kDqShares> ring_;
  int warp_, turn_ = 0;
};

template <bool kMultipliesDq>
DEVICE void sum_gradients(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  const int warpgroup = kAddsDq ? kMultipliesDq : warp / 4, first_row = warpgroup * kWarpgroupRows;
  Ring<kRowStages> row_ring(shared.row_barriers);
  Ring<kStages> ring(shared.column_barriers);
  DqProduct dq_product(shared, warp);
  const Turns<2> turns(warpgroup);

  for (Mailbox mailbox(shared.mailbox); mailbox.has_next();) {
    const Tile tile = mailbox.take(), own = tile.from_row(warp * kStripRows);
    const auto& scoring_rows = shared.scoring_rows[row_ring.stage()];
    const auto& weighing_rows = shared.weighing_rows[row_ring.stage()];
    RowStatistics of_row[2];
    if constexpr (!kKeyRows) find_statistics(call, own, of_row);
    Fragment<kHeadSize> scoring_sum = {};
    Fragment<kValueSize> dv = {};
    row_ring.wait_until_filled();

    const Interval heads = query_heads_of<kKeyRows>(call, tile);
    for (int head = heads.start; head < heads.stop; ++head) {
      const Tile of_head = afresh(tile, head);
      const BackwardStrip<kKeyRows> strip(call, of_head.from_row(warp * kStripRows));
      NO_UNROLL
      for (ColumnWalk walk(call, of_head); walk.more(); ring.release()) {
        const Step step = walk.next();
        const Columns& columns = shared.columns[ring.stage()];
        const auto& statistics = shared.statistics[ring.stage()];
        Fragment<kTileColumns> scores, gradients;
        ring.wait_until_filled();

        // The two products leave no bandwidth of shared memory, so what is needed under them is best read first.
        float shifts[kTileColumns / 4];
        UNROLL
        for (int slot = 0; kReadsAhead && slot < kTileColumns / 4; ++slot) shifts[slot] = statistics.shift(slot);
        auto shift = [&](int half, int slot) {
          return kReadsAhead ? shifts[slot] : kKeyRows ? statistics.shift(slot) : of_row[half].shift;
        };
        auto delta = [&](int half, int slot) { return kKeyRows ? statistics.delta(slot) : of_row[half].delta; };

        start_product<kHeadSize>(scores, rows_of(scoring_rows, first_row), rows_of(columns.scoring));
        if constexpr (kSumsScoring) {
          start_product<kValueSize>(gradients, rows_of(weighing_rows, first_row), rows_of(columns.weighing));
        }
        finish_products<kOverlaps>(scores);
        if constexpr (kSumsScoring && !kOverlaps) pin(gradients);
        RoundedFragment<kTileColumns> weights = rounded(strip.weigh(scores, step, shift)), rounded_gradients;
        if constexpr (kWeighsFirst) compute_first(scores.values);
        if constexpr (kOverlaps) finish_products<0>(gradients);
        if constexpr (kSumsScoring) {
          strip.differentiate(gradients, scores, step, delta);
          rounded_gradients = rounded(gradients);
        }

        auto add_to_scoring_sum = [&] {
          start_adding_product(scoring_sum, rounded_gradients, columns_of(columns.scoring));
        };
        if constexpr (kSumsDv) start_adding_product(dv, weights, columns_of(columns.weighing));
        if constexpr (kMultipliesDq) {
          Fragment<kHeadSize> dq[kDqShares];
          if constexpr (kDqLast) add_to_scoring_sum();
          dq_product.put(rounded_gradients);
          turns.wait();
          if constexpr (kDqLast) finish_products<0>(dv, scoring_sum);
          dq_product.start(dq, scoring_rows);
          turns.pass();
          if constexpr (!kDqLast) add_to_scoring_sum();
          if constexpr (kDqShares == 2) dq_product.hand_over<1 + !kDqLast>(dq[0]);
          dq_product.hand_over<!kDqLast>(dq[kDqShares - 1]);
        } else {
          turns.wait();
          if constexpr (kSumsScoring) add_to_scoring_sum();
          if constexpr (kAddsDq) dq_product.put(rounded_gradients);
          turns.pass();
        }
        finish_products<0>();
        if constexpr (kSumsScoring) pin(scoring_sum);
        if constexpr (kSumsDv) pin(dv);
      }
    }
    row_ring.release();

    if constexpr (kSumsDv) {
      finish_dv(call, dv);
      shared.outboxes.store<true>(warp, call.dv, params.other, own, dv);
    }
    if constexpr (kSumsScoring) {
      finish_gradient(call, scoring_sum);
      shared.outboxes.store<kKeyRows>(warp, kKeyRows ? call.dk : call.dq, params.result, own, scoring_sum);
    }
  }
  bulk_wait_read<0>();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) backward_hopper(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.mailbox.initialize(kConsumerWarps + 2 + kAddsDq);
    shared.row_barriers.initialize(1, kConsumerWarps);
    shared.column_barriers.initialize(kKeyRows ? 1 + 32 : 1, kConsumerWarps);
    shared.dq_barriers.initialize(4, 1);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    if (warp == 0) {
      find_tiles_and_load_rows(params, shared);
    } else if (warp == 1) {
      load_columns(params, shared);
    } else if (warp == 2 && kKeyRows) {
      load_statistics(params.call, shared);
    } else if (warp == 2) {
      prefetch_for_statistics(params, shared);
    } else if (warp == 3 && kAddsDq) {
      add_dq(params.call, shared);
    }
  } else if (kAddsDq && warp >= 8) {
    grow_registers<504 - kLoaderRegisters - kConsumerRegisters>();  // all that the block has left
    sum_gradients<kAddsDq>(params, shared, warp - 4);
  } else {
    grow_registers<kConsumerRegisters>();
    sum_gradients<false>(params, shared, warp - 4);
  }
}
