// The backward pass on Hopper: one persistent block per SM, which owns a tile of rows and streams the columns.
//
// The algebra is symmetric. With `kKeyRows` the block owns K and V, streams Q and dO, and sums dk or dv or both in its
// registers; otherwise it owns Q and dO, streams K and V, and sums dq. Q and K are the `scoring` tiles, dO and V the
// `weighing` ones. With `kAddsDq` a block that owns keys also adds its share of dq to global sums, so that a single
// launch does all, in five products instead of seven.
//
// Warps. In the first warpgroup, one warp draws tiles, mails them to the others and streams the columns; another loads
// the rows, and a third the statistics of streamed queries. Each of two further warpgroups owns 64 rows.
//
// Shared memory. A ring each for the rows and the columns. For dq, two tiles of score gradients, used in turn, and a
// place for each warp's share on its way out.
//
// Barriers. The rings' are as in the forward pass. A named barrier tells each warpgroup that the other's score
// gradients are written, and thereby that it has done with those of the step before.
#include "attention/dq_sums.cuh"
#include "attention/gradient.cuh"
#include "attention/persistent.cuh"
#include "ptx/mma.cuh"
#include "tile/maybe.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumerWarps = 8, kTileRows = 128;
static_assert(kThreads == kWarpgroupThreads + 32 * kConsumerWarps);
static_assert(kKeyRows || !(kSumsDv || kAddsDq));

// The warpgroups share a step's dq by queries if there are 128, and otherwise by channels.
constexpr bool kDqByQueries = kTileColumns == 2 * kWarpgroupRows;
static_assert(!kAddsDq || kDqByQueries || kTileColumns == kWarpgroupRows);

using ColumnWalk = Walk<kKeyRows, kTileRows, kTileColumns>;

struct Columns {
  SwizzledTile<Element, kTileColumns, kHeadSize> scoring;
  SwizzledTile<Element, kTileColumns, kValueSize> weighing;
};

struct ColumnStatistics {
  Vector<float, 2> shift[kTileColumns / 2], delta[kTileColumns / 2];
};

struct Shared {
  Columns columns[kStages];
  SwizzledTile<Element, kTileRows, kHeadSize> scoring_rows[kRowStages];
  Maybe<kSumsScoring, SwizzledTile<Element, kTileRows, kValueSize>[kRowStages]> weighing_rows;
  Maybe<kAddsDq, SwizzledTile<Element, kTileRows, kTileColumns>[kGradientStages]> gradients;
  Maybe<kAddsDq, LaneSums[kConsumerWarps][kDqColumns / 8][32]> dq;
  ColumnStatistics statistics[kStages];
  RingBarriers<kRowStages> row_barriers;
  RingBarriers<kStages> column_barriers;
  RingBarriers<kGradientStages> gradient_barriers;
  Mailbox::Storage mailbox;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Calls fill(stage, tile, first_column) when each step's stage is free. The tile's head is that step's query head.
template <class Fill>
DEVICE void for_each_step(const Attention& call, Tile tile, Ring<kStages>& ring, Fill fill) {
  const Interval heads = query_heads_of<kKeyRows>(call, tile);
  for (tile.head = heads.start; tile.head < heads.stop; ++tile.head) {
    NO_UNROLL
    for (ColumnWalk walk(call, tile); walk.more(); ring.advance()) {
      const Step step = walk.next();
      ring.wait_until_free();
      fill(ring.stage(), tile, step.first_column);
    }
  }
}

DEVICE void draw_tiles_and_load_columns(const HopperParams& params, Shared& shared) {
  const Attention& call = params.call;
  Tickets<kKeyRows, kTileRows> tickets;
  Mailbox mailbox(shared.mailbox);
  Ring<kStages> ring(shared.column_barriers);
  for (Tile drawn; mailbox.post(tickets, call, drawn);) {
    for_each_step(call, drawn, ring, [&](int stage, const Tile& tile, int first) {
      const TensorRows source = kKeyRows ? query_rows(tile) : key_rows(tile.with_head(kv_head_of(call, tile.head)));
      if (!elect_one()) return;
      ring.filled().arrive_and_expect(sizeof(Columns));
      source.load(shared.columns[stage].scoring, kKeyRows ? params.q : params.k, first, ring.filled());
      source.load(shared.columns[stage].weighing, kKeyRows ? params.dout : params.v, first, ring.filled());
    });
  }
}

DEVICE void load_statistics(const Attention& call, Shared& shared) {
  Mailbox mailbox(shared.mailbox);
  Ring<kStages> ring(shared.column_barriers);
  for (Tile received; mailbox.receive(received);) {
    for_each_step(call, received, ring, [&](int stage, const Tile& tile, int first) {
      // Two columns a lane at a time is what the registers hold. The mask hides those past the length.
      const RowStatistics* source = statistics_of(call, tile);
      NO_UNROLL
      for (int column = 2 * lane_index(); column < kTileColumns; column += 64) {
        const int last = tile.sequence.queries.length - 1;
        const RowStatistics even = source[min(first + column, last)], odd = source[min(first + column + 1, last)];
        shared.statistics[stage].shift[column / 2] = {{even.shift, odd.shift}};
        shared.statistics[stage].delta[column / 2] = {{even.delta, odd.delta}};
      }
      ring.filled().arrive();
    });
  }
}

DEVICE void load_rows(const HopperParams& params, Shared& shared) {
  const RowMap &scoring = kKeyRows ? params.k : params.q, &weighing = kKeyRows ? params.v : params.dout;
  Mailbox mailbox(shared.mailbox);
  Ring<kRowStages> ring(shared.row_barriers);
  for (Tile tile; mailbox.receive(tile); ring.advance()) {
    const TensorRows source = kKeyRows ? key_rows(tile) : query_rows(tile);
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
  }
}

// One warp's part in the product that gives a step's share of dq.
class DqShare {
 public:
  DEVICE DqShare(Shared& shared, int warp)
      : shared_(shared), written_(shared.gradient_barriers), read_(shared.gradient_barriers), warp_(warp) {}

  DEVICE void publish(const RoundedFragment<kTileColumns>& gradients) {
    if constexpr (kDelayDq) written_.wait_until_free();
    const int row = warp_ * kStripRows + lane_index() % 16;
    UNROLL
    for (int step = 0; step < kTileColumns / 16; ++step) {
      store_matrices(shared_.gradients[written_.stage()].at(row, step * 16 + lane_index() / 16 * 8),
                     gradients.steps[step]);
    }
    fence_async_proxy();
    if constexpr (kDelayDq) {
      __syncwarp();
      if (lane_index() == 0) written_.filled().arrive();
    }
    written_.advance();
  }

  DEVICE void start(Fragment<kDqColumns>& dq, const SwizzledTile<Element, kTileRows, kHeadSize>& keys) {
    if constexpr (kDelayDq) {
      read_.wait_until_filled();
    } else {
      named_barrier_wait(3, 32 * kConsumerWarps);
    }
    const int first_query = kDqByQueries ? warp_ / 4 * kWarpgroupRows : 0;
    start_product<kTileRows>(dq, columns_of(shared_.gradients[read_.stage()], first_query),
                             columns_of(keys, first_channel()));
  }

  // The number of this warp's strip of the sums, or -1.
  DEVICE int place(const Attention& call, const Tile& tile, Step step) const {
    const Tile strip = {tile.sequence, tile.head, step.first_column + (kDqByQueries ? warp_ : warp_ % 4) * kStripRows};
    return strip.first_row < tile.sequence.queries.length && first_channel() < kHeadSize ? dq_strip_of(call, strip)
                                                                                         : -1;
  }

  DEVICE void add(const Attention& call, int place, const Fragment<kDqColumns>& dq) {
    if constexpr (kDelayDq) {
      read_.release();
    } else {
      read_.advance();
    }
    if (place < 0) return;
    bulk_wait_read<0>();
    __syncwarp();
    UNROLL
    for (int eighth = 0; eighth < kDqColumns / 8; ++eighth)
      shared_.dq[warp_][eighth][lane_index()] = lane_sums(dq, eighth);
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      const int bytes = min(kHeadSize - first_channel(), kDqColumns) * kStripRows * sizeof(float);
      bulk_add(dq_sums_at(call, place, first_channel())->values, shared_.dq[warp_][0][0].values, bytes);
      bulk_commit();
    }
  }

 private:
  DEVICE int first_channel() const { return kDqByQueries ? 0 : warp_ / 4 * kDqColumns; }

  Shared& shared_;
  Ring<kGradientStages> written_, read_;
  int warp_;
};

DEVICE void sum_gradients(const Attention& call, Shared& shared, int warp) {
  const int first_row = warp / 4 * kWarpgroupRows;
  Mailbox mailbox(shared.mailbox);
  Ring<kRowStages> row_ring(shared.row_barriers);
  Ring<kStages> ring(shared.column_barriers);
  DqShare dq_share(shared, warp);
  const Turns<2> turns(kTurnsAt ? warp / 4 : 0);

  for (Tile tile; mailbox.receive(tile);) {
    const Tile own = tile.from_row(warp * kStripRows);
    const auto& scoring_rows = shared.scoring_rows[row_ring.stage()];
    const auto& weighing_rows = shared.weighing_rows[row_ring.stage()];
    Fragment<kHeadSize> scoring_sum = {};
    Fragment<kValueSize> dv = {};
    RowStatistics of_row[2];
    if constexpr (!kKeyRows) {
      UNROLL
      for (int half = 0; half < 2; ++half) of_row[half] = read_statistics(call, own, own.first_row + row_of(half));
    }
    auto shift = [&](int half, int slot) {
      return kKeyRows ? shared.statistics[ring.stage()].shift[slot / 2 * 4 + lane_index() % 4][slot % 2]
                      : of_row[half].shift;
    };
    auto delta = [&](int half, int slot) {
      return kKeyRows ? shared.statistics[ring.stage()].delta[slot / 2 * 4 + lane_index() % 4][slot % 2]
                      : of_row[half].delta;
    };
    int pending = -2;
    auto add_pending_dq = [&] {
      if (pending == -2) return;
      Fragment<kDqColumns> dq;
      dq_share.start(dq, scoring_rows);
      finish_products<0>(dq);
      dq_share.add(call, pending, dq);
    };
    row_ring.wait_until_filled();

    const Interval heads = query_heads_of<kKeyRows>(call, tile);
    for (tile.head = heads.start; tile.head < heads.stop; ++tile.head) {
      const BackwardStrip<kKeyRows> strip(call, own.with_head(tile.head));
      NO_UNROLL
      for (ColumnWalk walk(call, tile); walk.more();) {
        const Step step = walk.next();
        const Columns& columns = shared.columns[ring.stage()];
        Fragment<kTileColumns> scores, gradients;
        const auto lookups = [&] {
          if constexpr (kLooksAhead) {
            return strip.look_up<kTileColumns>(step);
          } else {
            return step;
          }
        }();
        ring.wait_until_filled();
        if constexpr (kTurnsAt == 1) turns.wait();
        start_product<kHeadSize>(scores, rows_of(scoring_rows, first_row), rows_of(columns.scoring));
        if constexpr (kSumsScoring) {
          start_product<kValueSize>(gradients, rows_of(weighing_rows, first_row), rows_of(columns.weighing));
        }
        if constexpr (kTurnsAt == 1) turns.pass();

        finish_products<kSumsScoring>(scores);
        strip.hide(scores, step);
        RoundedFragment<kTileColumns> weights = rounded(strip.exponentiate(scores, lookups, shift));
        auto start_dv = [&] { start_adding_product(dv, weights, columns_of(columns.weighing)); };
        if constexpr (kSumsDv && kEarlyDv) start_dv();

        if constexpr (kSumsScoring) {
          finish_products<kSumsDv && kEarlyDv>(gradients);
          strip.differentiate(gradients, scores, delta);
          RoundedFragment<kTileColumns> rounded_gradients = rounded(gradients);
          if constexpr (kAddsDq && kPublishFirst) dq_share.publish(rounded_gradients);
          if constexpr (kTurnsAt == 2) turns.wait();
          if constexpr (kSumsDv && !kEarlyDv) start_dv();
          if constexpr (kAddsDq && !kPublishFirst) dq_share.publish(rounded_gradients);

          Fragment<kDqColumns> dq;
          if constexpr (kAddsDq && !kDelayDq) dq_share.start(dq, scoring_rows);
          start_adding_product(scoring_sum, rounded_gradients, columns_of(columns.scoring));
          if constexpr (kTurnsAt == 2) turns.pass();
          if constexpr (kAddsDq && !kDelayDq) {
            finish_products<1>(dq);
            dq_share.add(call, dq_share.place(call, tile, step), dq);
          }
        }
        finish_products<0>();
        if constexpr (kSumsScoring) pin(scoring_sum);
        if constexpr (kSumsDv) pin(dv);
        ring.release();
        if constexpr (kAddsDq && kDelayDq) {
          add_pending_dq();
          pending = dq_share.place(call, tile, step);
        }
      }
    }
    if constexpr (kAddsDq && kDelayDq) add_pending_dq();
    row_ring.release();
    if constexpr (kSumsDv) store_dv(call, own, dv);
    if constexpr (kSumsScoring) store_gradient<kKeyRows>(call, own, scoring_sum);
  }
  if constexpr (kAddsDq) bulk_wait_read<0>();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) backward_hopper(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.mailbox.barriers.initialize(1, kConsumerWarps + (kKeyRows ? 2 : 1));
    shared.row_barriers.initialize(1, kConsumerWarps);
    shared.column_barriers.initialize(kKeyRows ? 1 + 32 : 1, kConsumerWarps);
    shared.gradient_barriers.initialize(kConsumerWarps, kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    if (warp == 0) draw_tiles_and_load_columns(params, shared);
    if (warp == 1) load_rows(params, shared);
    if (warp == 2 && kKeyRows) load_statistics(params.call, shared);
  } else {
    grow_registers<kConsumerRegisters>();
    sum_gradients(params.call, shared, warp - 4);
  }
}
