// dbias, for either family: the gradients of the scores, summed in a fixed order over the axes that bias broadcasts.
//
// Scores come in patches of 16 queries by `kTileKeys` keys. Each of the `schedule.tickets` patches of dbias is the sum
// of `schedule.units` of them, its terms.
//
// Warps. `schedule.group` warps share a patch of dbias, and take its terms in turn.
//
// Shared memory and barriers. Each warp leaves its sums, and after one barrier the group adds them up and writes them.
#include "attention/gradient.cuh"
#include "attention/rows.cuh"
#include "tile/direct.cuh"

struct Shared {
  Real sums[kThreads / 32][kStripRows][kTileKeys + 8];  // padded against bank conflicts
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Patch {
  int batch, head, first_query, first_key;
};

// An axis that dbias has counts patches, and one that it broadcasts counts terms.
DEVICE Patch locate_patch(const Attention& call, u32 ticket, u32 term) {
  auto take = [&](int extent, i64 stride) {
    const u32 number = stride ? ticket : term, rest = number / max(extent, 1);
    ticket = stride ? rest : ticket;
    term = stride ? term : rest;
    return int(number - rest * max(extent, 1));
  };
  Patch patch = {};
  patch.first_query = take(ceil_div(call.q_length, kStripRows), call.dbias.query_stride) * kStripRows;
  patch.first_key = take(ceil_div(call.kv_length, kTileKeys), call.dbias.key_stride) * kTileKeys;
  patch.head = take(call.q_heads, call.dbias.head_stride);
  UNROLL
  for (int axis = 0; axis < kBatchAxes; ++axis) {
    patch.batch =
        patch.batch * call.batch_extents[axis] + take(call.batch_extents[axis], call.dbias.batch_strides[axis]);
  }
  return patch;
}

DEVICE bool shows_anything(const Attention& call, const Tile& strip, int first_key) {
  const Sequence& sequence = strip.sequence;
  const Interval queries = {strip.first_row, min(strip.first_row + kStripRows, sequence.queries.length)};
  const Interval keys = Interval{first_key, first_key + kTileKeys}.within(
      {columns_in_window<false>(call, sequence, queries.start).start,
       columns_in_window<false>(call, sequence, queries.stop - 1).stop});
  return queries.start < queries.stop && keys.start < keys.stop && coverage(call, strip, queries, keys) & kSomeVisible;
}

DEVICE void add_term(Fragment<kTileKeys>& sums, const Attention& call, const Patch& patch) {
  const Sequence sequence =
      read_sequence(call, patch.batch, {0, call.q_length, call.q_length}, {0, call.kv_length, call.kv_length});
  const Tile tile = {sequence, patch.head, patch.first_query};
  if (!shows_anything(call, tile, patch.first_key)) return;

  const HeadRows queries = head_rows<false>(call, sequence, tile.head), keys = columns_for<false>(call, tile);
  const RowStatistics statistics[2] = {read_statistics(call, tile, tile.first_row + row_of(0)),
                                       read_statistics(call, tile, tile.first_row + row_of(1))};
  const BackwardStrip<false, true> strip(call, tile);
  auto slopes = dot_products<kTileKeys>(queries.scoring, tile.first_row, keys.scoring, patch.first_key);
  strip.weigh(slopes, {patch.first_key, true}, [&](int half, int) { return statistics[half].shift; });
  auto gradients = dot_products<kTileKeys>(queries.weighing, tile.first_row, keys.weighing, patch.first_key);
  strip.differentiate(gradients, slopes, {patch.first_key, true},
                      [&](int half, int) { return statistics[half].delta; });
  // What is hidden adds nothing, even beside a NaN.
  sums.for_each([&](Real& sum, int half, int slot) {
    const bool counts = tile.first_row + row_of(half) < sequence.queries.length && slopes(half, slot) != 0;
    if (counts) sum += gradients(half, slot);
  });
}

// Thread `thread` of the group whose sums start at `first_warp`.
DEVICE void write_patch(const Attention& call, const Shared& shared, const Patch& patch, int first_warp, int thread) {
  const Option& dbias = call.dbias;
  const int rows = dbias.query_stride ? min(call.q_length - patch.first_query, kStripRows) : 1;
  const int columns = dbias.key_stride ? min(call.kv_length - patch.first_key, kTileKeys) : 1;
  const int summed_rows = dbias.query_stride ? 1 : kStripRows, summed_columns = dbias.key_stride ? 1 : kTileKeys;
  const i64 corner =
      offset_in(dbias, call, patch.batch, patch.head, patch.first_query) + patch.first_key * dbias.key_stride;
  for (int index = thread; index < rows * kTileKeys; index += 32 * call.schedule.group) {
    const int row = index / kTileKeys, column = index % kTileKeys;
    if (column >= columns) continue;
    Real total = 0;
    NO_UNROLL
    for (int warp = first_warp; warp < first_warp + call.schedule.group; ++warp) {
      NO_UNROLL
      for (int down = 0; down < summed_rows; ++down) {
        NO_UNROLL
        for (int across = 0; across < summed_columns; ++across) total += shared.sums[warp][row + down][column + across];
      }
    }
    element_at<DbiasElement>(dbias, corner + row * dbias.query_stride + column * dbias.key_stride) =
        narrow<DbiasElement>(total);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) bias_gradient(const __grid_constant__ Attention call) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), member = warp % call.schedule.group;
  const int ticket = blockIdx.x * (kThreads / 32 / call.schedule.group) + warp / call.schedule.group;
  const int terms = ticket < call.schedule.tickets ? call.schedule.units : 0;

  Fragment<kTileKeys> sums = {};
  NO_UNROLL
  for (int term = member; term < terms; term += call.schedule.group)
    add_term(sums, call, locate_patch(call, ticket, term));
  sums.for_each([&](Real sum, int half, int slot) { shared.sums[warp][row_of(half)][column_of(slot)] = sum; });
  __syncthreads();
  if (ticket < call.schedule.tickets) {
    write_patch(call, shared, locate_patch(call, ticket, 0), warp - member, 32 * member + lane_index());
  }
}
