// The tiles of columns in which a tile of rows sees anything, from the last to the first.
#pragma once

#include "attention/visibility.cuh"

struct Step {
  int first_column;
  bool partial;  // `mask` or `key_range` may hide some of it, or a page that its loader missed
};

// Every warp that needs the steps walks for itself, all its lanes together, and all come to the same ones.
template <bool kKeyRows, int kRows, int kColumns>
class Walk {
 public:
  // The tile's head is a query head, also when its rows are keys.
  DEVICE Walk(const Attention& call, const Tile& tile) : call_(call), tile_(tile) {
    const Interval own = rows();
    Interval seen = {columns_in_window<kKeyRows>(call, tile.sequence, own.start).start,
                     columns_in_window<kKeyRows>(call, tile.sequence, own.stop - 1).stop};
    if constexpr (kHasRange && !kSparse) seen = seen.within(hull_of_ranges(call, tile.sequence, own));
    first_ = u32(seen.start) / kColumns;
    end_ = own.start < own.stop && seen.start < seen.stop ? ceil_div<u32>(seen.stop, kColumns) : first_;
    look_ahead();
  }

  DEVICE bool more() const { return kSparse ? visible_ != 0 : end_ > first_; }

  // Only if there is `more`.
  DEVICE Step next() {
    if constexpr (!kSparse) return {--end_ * kColumns, false};
    const int bit = 31 - __clz(visible_);
    const Step step = {(end_ + bit) * kColumns, bool(partial_ >> bit & 1)};
    visible_ ^= 1u << bit;
    look_ahead();
    return step;
  }

 private:
  // The ranges of neighbouring queries seldom leave gaps, but the queries that see a key may lie anywhere.
  static constexpr bool kSparse = kHasMask || (kHasRange && kKeyRows);

  DEVICE Interval rows() const {
    return Interval{tile_.first_row, tile_.first_row + kRows}.within({0, tile_.sequence.row_side<kKeyRows>().length});
  }

  // Each lane examines one of the next 32 tiles, until some tile has something to show.
  DEVICE void look_ahead() {
    while (kSparse && visible_ == 0 && end_ > first_) {
      end_ -= 32;
      const int candidate = end_ + lane_index(), length = tile_.sequence.column_side<kKeyRows>().length;
      u32 found = 0;
      if (candidate >= first_) {
        const Interval columns = {candidate * kColumns, min((candidate + 1) * kColumns, length)};
        found = kKeyRows ? coverage(call_, tile_, columns, rows()) : coverage(call_, tile_, rows(), columns);
      }
      __syncwarp();
      visible_ = __ballot_sync(kAllLanes, found & kSomeVisible);
      partial_ = __ballot_sync(kAllLanes, found & kSomeHidden);
    }
  }

  const Attention& call_;
  Tile tile_;
  int first_, end_;                // the tiles not yet taken, or if sparse not yet examined
  u32 visible_ = 0, partial_ = 0;  // a bit for each of the tiles from `end_` on
};

// After the last step comes one past every length. Loading it reads nothing, and is cheaper than a branch.
template <class ColumnWalk>
DEVICE Step next_or_outside(ColumnWalk& walk) {
  return walk.more() ? walk.next() : Step{kLargestOffset, false};
}
