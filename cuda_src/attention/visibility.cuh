// Which keys a query sees. Causality, windows, lengths and key ranges each leave one interval.
#pragma once

#include "attention/coverage.cuh"
#include "attention/sequence.cuh"

struct alignas(8) Interval {
  int start, stop;

  DEVICE bool holds(int index) const { return start <= index && index < stop; }
  DEVICE bool covers(Interval other) const { return start <= other.start && other.stop <= stop; }
  DEVICE bool meets(Interval other) const { return start < other.stop && other.start < stop; }
  DEVICE Interval within(Interval other) const { return {max(start, other.start), min(stop, other.stop)}; }
};

// The columns that the window and the lengths leave to a row. Both ends rise with the row.
template <bool kKeyRows>
DEVICE Interval columns_in_window(const Attention& call, const Sequence& sequence, int row) {
  const int centre = kKeyRows ? row - sequence.offset : row + sequence.offset;
  const int before = kKeyRows ? call.window_right : call.window_left;
  const int after = kKeyRows ? call.window_left : call.window_right;
  const int length = sequence.column_side<kKeyRows>().length;
  // centre - before and centre + after + 1, clamped in an order that cannot overflow.
  return {kKeyRows || kHasWindowLeft ? min(max(centre, before) - before, length) : 0,
          !kKeyRows || kHasWindowLeft ? max(min(centre, length - 1 - after) + after + 1, 0) : length};
}

// The keys that some query of a block sees, and those that all see.
struct alignas(16) RangeSummary {
  Interval some, all;
};

// `key_range` by row of the array, as the first pass left it.
DEVICE Interval* key_ranges(const Attention& call, int batch) {
  return &element_at<Interval>(call.key_ranges, i64(batch) * call.q_length);
}

DEVICE RangeSummary* range_summaries(const Attention& call, int batch) {
  return &element_at<RangeSummary>(call.range_summaries, i64(batch) * ceil_div(call.q_length, kSummaryBlock));
}

// An interval that holds the ranges of these queries, which lie inside the length. The whole warp looks together.
DEVICE Interval hull_of_ranges(const Attention& call, const Sequence& sequence, Interval queries) {
  const int begin = sequence.queries.begin, block = u32(begin + queries.start) / kSummaryBlock + lane_index();
  Interval some = {call.kv_length, 0};
  if (block * kSummaryBlock < begin + queries.stop) some = range_summaries(call, sequence.batch())[block].some;
  return {warp_min(some.start), -warp_min(-some.stop)};
}

// Errs towards both flags. The intervals are not empty and lie inside the lengths.
DEVICE u32 coverage(const Attention& call, const Tile& tile, Interval queries, Interval keys) {
  const int begin = tile.sequence.queries.begin, batch = tile.sequence.batch();
  u32 found = 0;
  NO_UNROLL
  for (int block = (begin + queries.start) / kSummaryBlock; block * kSummaryBlock < begin + queries.stop; ++block) {
    u32 by_range = kSomeVisible, by_mask = kHasMask ? 0 : kSomeVisible;
    if constexpr (kHasRange) {
      const RangeSummary summary = range_summaries(call, batch)[block];
      by_range = (summary.some.meets(keys) ? kSomeVisible : 0) | (summary.all.covers(keys) ? 0 : kSomeHidden);
    }
    if constexpr (kHasMask) {
      const Option& summary = call.mask_summary;
      const u8* row = &element_at<u8>(summary, offset_in(summary, call, batch, tile.head, block));
      const u32 last = u32(keys.stop - 1) / kSummaryBlock, step = summary.key_stride;
      NO_UNROLL
      for (u32 column = u32(keys.start) / kSummaryBlock; column <= last; column += 2) {
        by_mask |= row[column * step] | row[min(column + 1, last) * step];
      }
    }
    found |= (by_range & by_mask & kSomeVisible) | ((by_range | by_mask) & kSomeHidden);
  }
  return found;
}
