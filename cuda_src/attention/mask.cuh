// Sets the scores of hidden keys to minus infinity.
#pragma once

#include "attention/pages.cuh"
#include "attention/plane.cuh"
#include "attention/walk.cuh"

template <bool kKeyRows>
class Mask {
 public:
  DEVICE Mask(const Attention& call, const Strip& strip)
      : call_(call),
        sequence_(strip.sequence),
        dense_(call, call.mask, strip),
        ranges_(key_ranges(call, strip.sequence.batch()) + strip.sequence.queries.begin),
        queries_(strip.sequence.queries.length),
        rows_{strip.rows[0], strip.rows[1]} {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = strip.rows[half];
      if constexpr (kKeyRows) {
        visible_[half] = columns_in_window<true>(call, strip.sequence, row);
        if (row >= strip.sequence.keys.length) visible_[half].start = kLargestOffset;
      } else {
        // The results of a query past the length are discarded, so it can borrow a neighbour's keys and spare the
        // warp from masking every tile.
        const int query = nearest_within(row, queries_);
        visible_[half] = columns_in_window<false>(call, strip.sequence, query);
        if (kHasRange && queries_ > 0) visible_[half] = visible_[half].within(ranges_[query]);
      }
      visible_[half] = {kHasStart ? visible_[half].start - column_of(0) : 0, visible_[half].stop - column_of(0)};
    }
  }

  template <int kColumns>
  DEVICE void apply(Fragment<kColumns>& scores, Step step) const {
    const Interval columns = own_columns<kColumns>(step);
    hide(scores, step, __any_sync(kAllLanes, !visible_[0].covers(columns) || !visible_[1].covers(columns)));
  }

  // What the intervals of all lanes have in common. A kernel with a register to keep it spares each step the vote.
  DEVICE Interval common() const {
    const Interval both = visible_[0].within(visible_[1]);
    return {kHasStart ? -warp_min(-both.start) : 0, warp_min(both.stop)};
  }

  template <int kColumns>
  DEVICE void apply(Fragment<kColumns>& scores, Step step, Interval common) const {
    const Interval columns = own_columns<kColumns>(step);
    hide(scores, step, (kHasStart && columns.start < common.start) || columns.stop > common.stop);
  }

 private:
  // This lane's first to last, less its first column in the tile.
  template <int kColumns>
  static DEVICE Interval own_columns(Step step) {
    return {step.first_column, step.first_column + kColumns - 6};
  }

  template <int kColumns>
  DEVICE void hide(Fragment<kColumns>& scores, Step step, bool meets_edge) const {
    const bool lacks_page = kIsPaged && step.partial;
    if (meets_edge | lacks_page) {  // so that the usual step takes one jump
      if (meets_edge) hide_outside_intervals(scores, step.first_column);
      if (lacks_page) hide_keys_without_page(scores, step.first_column);
    }
    if ((kHasMask || (kHasRange && kKeyRows)) && step.partial && queries_ > 0) {
      hide_unless<kColumns % 64 ? 4 : 8>(scores,
                                         [&](int half, int slot) { return listed(step.first_column, half, slot); });
    }
    const Interval drafted = {sequence_.offset, sequence_.offset + call_.draft_length};
    if (kHasDraft && drafted.meets({step.first_column, step.first_column + kColumns}) && queries_ > 0) {
      hide_by_draft(scores, step.first_column);
    }
  }

  template <int kColumns>
  DEVICE void hide_keys_without_page(Fragment<kColumns>& scores, int first_column) const {
    UNROLL
    for (int first = 0; first < kColumns; first += 32) {
      const int key = first_column + first + lane_index();
      const bool missing = key < sequence_.keys.length && !slot_of(call_, sequence_.index, key).exists(call_);
      const u32 bits = __ballot_sync(kAllLanes, missing) >> column_of(0);
      scores.for_each([&](Real& score, int, int slot) {
        if (slot / 8 == first / 32 && bits & 1u << (slot % 8 / 2 * 8 + slot % 2)) score = -infinity();
      });
    }
  }

  // `draft_mask` counts keys from the first query's own.
  template <int kColumns>
  DEVICE void hide_by_draft(Fragment<kColumns>& scores, int first_column) const {
    const Option& draft = call_.draft_mask;
    const u32 length = call_.draft_length;
    hide_unless<1>(scores, [&](int half, int slot) {
      const u32 key = first_column + column_of(slot) - sequence_.offset;
      if (u32(rows_[half]) >= length || key >= length) return true;
      return element_at<MaskElement>(
                 draft, offset_in(draft, call_, sequence_.index, 0, rows_[half]) + key * draft.key_stride) != 0;
    });
  }

  // Looks up `kAtOnce` slots at a time, because each load in flight takes a register.
  template <int kAtOnce, int kColumns, class Visible>
  static DEVICE void hide_unless(Fragment<kColumns>& scores, Visible visible) {
    UNROLL
    for (int first = 0; first < kColumns / 4; first += 32) {
      u32 bits[2] = {0, 0};
      NO_UNROLL
      for (int slot = min(first + 32, kColumns / 4); slot > first; slot -= kAtOnce) {
        UNROLL
        for (int index = 0; index < 2 * kAtOnce; ++index)
          bits[index % 2] = 2 * bits[index % 2] + visible(index % 2, slot - 1 - index / 2);
      }
      hide_slots(scores, first, bits);
    }
  }

  // Of the 32 slots from `first` on, those whose bit is clear. That costs one instruction a score.
  template <int kColumns>
  static DEVICE void hide_slots(Fragment<kColumns>& scores, int first, const u32 (&bits)[2]) {
    scores.for_each([&](Real& score, int half, int slot) {
      if (slot / 32 == first / 32 && !(bits[half] & 1u << slot % 32)) score = -infinity();
    });
  }

  static constexpr bool kHasStart = kKeyRows || kHasWindowLeft || kHasRange;

  template <int kColumns>
  DEVICE void hide_outside_intervals(Fragment<kColumns>& scores, int first_column) const {
    UNROLL
    for (int first = 0; first < kColumns; first += 128) {
      u32 bits[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        bits[half] = slots_before(visible_[half].stop - first_column - first);
        if (kHasStart) {
          bits[half] &= ~slots_before(visible_[half].start - first_column - first);
        }
      }
      hide_slots(scores, first / 4, bits);
    }
  }

  // A bit for each of this lane's first 32 slots that lies less than `column` after its first.
  static DEVICE u32 slots_before(int column) {
    const int ahead = max(column, 0), count = ahead / 8 * 2 + min(ahead % 8, 2);
    return count >= 32 ? ~0u : (1u << count) - 1;
  }

  // The conditions that are no interval of this row, and are looked up score by score.
  DEVICE bool listed(int first_column, int half, int slot) const {
    bool visible = true;
    if constexpr (kHasMask) visible = dense_(first_column, half, slot) != 0;
    if constexpr (kHasRange && kKeyRows) {
      const Interval range = ranges_[min(first_column + column_of(slot), queries_ - 1)];
      visible &= range.holds(rows_[half]);
    }
    return visible;
  }

  const Attention& call_;
  Sequence sequence_;
  Interval visible_[2];  // less this lane's first column
  Plane<kKeyRows, MaskElement> dense_;
  const Interval* ranges_;
  int queries_, rows_[2];
};
