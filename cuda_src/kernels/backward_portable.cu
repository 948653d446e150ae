// The backward pass on any card with tensor cores: a block owns a tile of rows and streams the columns.
//
// The algebra is symmetric. With `kKeyRows` the block owns K and V, streams Q and dO, and sums dk and dv in its
// registers; otherwise it owns Q and dO, streams K and V, and sums dq. Q and K are the `scoring` tiles, dO and V the
// `weighing` ones. With `kAddsDq` a block that owns keys also adds its share of dq to global sums, so that a single
// launch does all, in five products instead of seven.
//
// Warps. All load together. `kStrips` strips of rows belong to a team of `kTeamWarps` warps, which split the columns
// for the scores and the channels for the sums. For dq, all warps split a step's queries and channels anew.
//
// Shared memory. The rows, one or two stages of columns, and the weights and score gradients that change hands.
//
// Barriers. The first of a step says that its columns have landed, and that all warps have done with the step before.
// The next says that the weights and gradients are written. A single stage needs one more before it is filled again,
// under the product for dq.
#include "attention/column_statistics.cuh"
#include "attention/dq_sums.cuh"
#include "attention/gradient.cuh"
#include "attention/rows.cuh"
#include "tile/exchange.cuh"
#include "tile/maybe.cuh"

constexpr int kWarps = kThreads / 32, kWarpRows = kStrips * kStripRows, kWarpColumns = kTileColumns / kTeamWarps;
constexpr bool kInTeams = kTeamWarps > 1;
static_assert(kWarps / kTeamWarps * kWarpRows == kTileRows && kWarpColumns % 16 == 0);
static_assert(2 * kTileColumns <= kThreads && (kKeyRows || !kAddsDq));

constexpr int kDqTeams = kTileColumns / (kDqStrips * kStripRows), kDqTeamWarps = kAddsDq ? kWarps / kDqTeams : 1;
static_assert(!kAddsDq || kDqTeams * kDqTeamWarps == kWarps);

// Shares are multiples of 16 channels, so the last may reach into a tile's padding.
constexpr int share_of(int channels, int warps) { return (channels + 16 * warps - 1) / (16 * warps) * 16; }
constexpr int kScoringShare = share_of(kHeadSize, kTeamWarps), kDvShare = share_of(kValueSize, kTeamWarps);
constexpr int kDqShare = share_of(kHeadSize, kDqTeamWarps);

template <int kRows, int kScoringColumns, int kWeighingColumns>
struct Tiles {
  SwizzledTile<Element, kRows, kScoringColumns> scoring;
  SwizzledTile<Element, kRows, kWeighingColumns> weighing;

  DEVICE void start_copy(const HeadRows& source, int first) {
    source.scoring.copy_to(scoring, first);
    source.weighing.copy_to(weighing, first);
  }
};

struct Shared {
  Tiles<kTileRows, kDqShare * kDqTeamWarps, kValueSize> rows;
  Tiles<kTileColumns, kScoringShare * kTeamWarps, kDvShare * kTeamWarps> columns[kStages];
  Maybe<kInTeams && kKeyRows, Exchange<kTileRows, kTileColumns>[1]> weights;
  Maybe<kInTeams || kAddsDq, Exchange<kTileRows, kTileColumns>[1]> gradients;
  ColumnStatistics<kThreads / 2> statistics[kStages];  // a float for every thread, which spares a branch
  Tile tiles[kWarps];                                  // spares the registers between one head and the next
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE void add_to_dq(const Attention& call, Shared& shared, const Tile& tile, Step step, u32 warp) {
  const int first_query = warp / kDqTeamWarps * kDqStrips * kStripRows, first_channel = warp % kDqTeamWarps * kDqShare;
  Array<Fragment<kDqShare>, kDqStrips> dq = {};
  add_shared_product<kTileRows>(dq, shared.gradients[0].columns_from(first_query),
                                columns_of(shared.rows.scoring, first_channel));

  const Tile queries = {tile.sequence, tile.head, step.first_column + first_query};
  LaneSums* sums = dq_sums_of(call, queries, first_channel);
  UNROLL
  for (int strip = 0; strip < kDqStrips; ++strip) {
    if (queries.first_row + strip * kStripRows >= tile.sequence.queries.length) break;
    UNROLL
    for (int eighth = 0; eighth < kDqShare / 8; ++eighth) {
      if (kDqShare * kDqTeamWarps > kHeadSize && first_channel + 8 * eighth >= kHeadSize) break;
      add_lane_sums(sums + (strip * kHeadSize / 8 + eighth) * 32, lane_sums(dq[strip], eighth));
    }
  }
}

// Asking for the warp's number again is cheaper than keeping all that follows from it in registers.
DEVICE void store_sums(const Attention& call, const Shared& shared,
                       Array<Fragment<kScoringShare>, kStrips>& scoring_sum, Array<Fragment<kDvShare>, kStrips>& dv) {
  const u32 warp = warp_index(), member = warp % kTeamWarps;
  UNROLL
  for (int index = 0; index < kStrips; ++index) {
    const Tile strip = shared.tiles[warp].from_row(warp / kTeamWarps * kWarpRows + index * kStripRows);
    if constexpr (kKeyRows) store_dv(call, strip, dv[index], member * kDvShare);
    store_gradient<kKeyRows>(call, strip, scoring_sum[index], member * kScoringShare);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    backward_portable(const __grid_constant__ Attention call) {
  Shared& shared = shared_memory<Shared>();
  const Tile own = locate<kKeyRows, kTileRows>(call, blockIdx.x);
  if (!has_rows<kKeyRows>(own)) return;
  shared.rows.start_copy(head_rows<kKeyRows>(call, own.sequence, own_head_of<kKeyRows>(call, own)), own.first_row);

  const u32 warp = warp_index();
  if (lane_index() == 0) shared.tiles[warp] = own;
  __syncwarp();
  const int first_row = warp / kTeamWarps * kWarpRows, member = warp % kTeamWarps, first_column = member * kWarpColumns;
  Array<Fragment<kScoringShare>, kStrips> scoring_sum = {};
  Array<Fragment<kDvShare>, kStrips> dv = {};
  RowStatistics of_row[kStrips][2];
  if constexpr (!kKeyRows) {
    UNROLL
    for (int index = 0; index < 2 * kStrips; ++index) {
      of_row[index / 2][index % 2] = read_statistics(call, own, own.first_row + first_row + row_of(index));
    }
  }

  int stage = 0;
  NO_UNROLL
  for (int turn = 0; turn < (kKeyRows ? call.heads_per_share : 1); ++turn) {
    Tile kept = shared.tiles[warp_index()];
    const Interval heads = query_heads_of<kKeyRows>(call, kept);
    if (heads.start + turn >= heads.stop) kept.sequence.queries.length = 0;  // a smaller share; leaving would spill
    const Tile tile = uniform(kept.with_head(min(heads.start + turn, heads.stop - 1)));
    const HeadRows source = columns_for<kKeyRows>(call, tile);
    Walk<kKeyRows, kTileRows, kTileColumns> walk(call, tile);
    Step next;
    bool more;
    auto ask_for_next = [&](int free_stage) {
      more = walk.more();
      next = next_or_outside(walk);
      shared.columns[free_stage].start_copy(source, next.first_column);
      if constexpr (kKeyRows) shared.statistics[free_stage].start_copy(call, tile, next.first_column, threadIdx.x);
    };
    ask_for_next(stage);
    const auto strips = array_of<kStrips>(
        [&](int strip) { return BackwardStrip<kKeyRows>(call, tile.from_row(first_row + strip * kStripRows)); });

    NO_UNROLL
    for (; more; stage ^= kStages - 1) {
      const Step step = next, own_step = {step.first_column + first_column, step.partial};
      auto& columns = shared.columns[stage];
      const auto& statistics = shared.statistics[stage];
      finish_block_copies();

      // The mask's branches come first, so that the exponentials can run between the next products.
      Array<Fragment<kWarpColumns>, kStrips> scores = {}, gradients = {}, weights;
      add_shared_product<kHeadSize>(scores, rows_of<kLeft>(shared.rows.scoring, first_row),
                                    rows_of<kRight>(columns.scoring, first_column));
      if constexpr (kStages == 2) ask_for_next(stage ^ 1);
      UNROLL
      for (int strip = 0; strip < kStrips; ++strip) strips[strip].hide(scores[strip], own_step);
      UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        weights[strip] = strips[strip].exponentiate(scores[strip], own_step, [&](int half, int slot) {
          return kKeyRows ? statistics.shift(slot, first_column) : of_row[strip][half].shift;
        });
      }
      if constexpr (kKeyRows && !kInTeams) {
        add_product<kTileColumns>(dv, rows_of(weights), columns_of(columns.weighing));
      }
      add_shared_product<kValueSize>(gradients, rows_of<kLeft>(shared.rows.weighing, first_row),
                                     rows_of<kRight>(columns.weighing, first_column));
      if constexpr (kKeyRows && kInTeams) shared.weights[0].write(weights, first_row, first_column);
      UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        strips[strip].differentiate(gradients[strip], scores[strip], own_step, [&](int half, int slot) {
          return kKeyRows ? statistics.delta(slot, first_column) : of_row[strip][half].delta;
        });
      }
      if constexpr (kInTeams || kAddsDq) shared.gradients[0].write(gradients, first_row, first_column);

      if constexpr (kInTeams) {
        __syncthreads();
        if constexpr (kKeyRows) {
          add_shared_product<kTileColumns>(dv, shared.weights[0].rows_from(first_row),
                                           columns_of(columns.weighing, member * kDvShare));
        }
        add_shared_product<kTileColumns>(scoring_sum, shared.gradients[0].rows_from(first_row),
                                         columns_of(columns.scoring, member * kScoringShare));
      } else {
        add_product<kTileColumns>(scoring_sum, rows_of(gradients), columns_of(columns.scoring));
      }
      if constexpr (kStages == 1 || (kAddsDq && !kInTeams)) __syncthreads();
      if constexpr (kStages == 1) ask_for_next(0);
      if constexpr (kAddsDq) add_to_dq(call, shared, tile, step, warp);
    }
    // The zeros for the step after the last must land before the next head's columns are asked for.
    finish_own_copies();
  }

  store_sums(call, shared, scoring_sum, dv);
}
