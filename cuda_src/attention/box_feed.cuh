// How one warp of the Hopper forward kernel fills a ring of keys or of values through the copy engine.
#pragma once

#include "attention/key_ring.cuh"
#include "attention/pages.cuh"
#include "attention/persistent.cuh"

constexpr int kBoxes = kLoadsRows ? 1 : kTileKeys / kBoxKeys;  // of a step over a cache; none straddles two pages

// The boxes of as many steps as the warp has lanes for, one to a lane. They are best asked for ahead, since the page
// table's answer queues behind all copies that were asked for before.
class PageBoxes {
 public:
  // Takes one step at least.
  DEVICE PageBoxes(const Attention& call, const CachedKeys& cached, KeyWalk& walk) {
    NO_UNROLL
    do {
      const int first_key = next_or_outside(walk).first_column;
      if (lane_index() / kBoxes == steps_) first_key_ = first_key;
    } while (++steps_ < 32 / kBoxes && walk.more());
    page_ = (is_wanted(cached) ? slot_of(call, cached.sequence, key()) : kNowhere).page;
  }

  DEVICE int steps() const { return steps_; }

  // This lane's. One that is before the window or has no page arrives as zeros.
  DEVICE TensorRows rows(const Attention& call, const CachedKeys& cached) const {
    const Slot own = slot(call);
    if (!own.exists(call)) return {0, cached.head, 0, 0};
    return {int(own.page), cached.head, own.row, cached.keys.stop - key()};
  }

  // The lanes that want a page which does not exist.
  DEVICE u32 lacking(const Attention& call, const CachedKeys& cached) const {
    return __ballot_sync(kAllLanes, is_wanted(cached) & !slot(call).exists(call));
  }

  static DEVICE u32 lanes_of(int step) { return kAllLanes >> (32 - kBoxes) << step * kBoxes; }
  static DEVICE int own_row() { return lane_index() % kBoxes * kBoxKeys; }

 private:
  DEVICE int key() const { return first_key_ + own_row(); }
  DEVICE Slot slot(const Attention& call) const { return {page_, row_in_page(call, key())}; }
  DEVICE bool is_wanted(const CachedKeys& cached) const { return cached.keys.meets({key(), key() + kBoxKeys}); }

  int steps_ = 0, first_key_ = kLargestOffset;
  PageNumber page_;
};

// Only the warp that `leads` asks for the next tile, and tells of missing pages.
template <int kColumns>
DEVICE void feed_boxes(const Attention& call, Mailbox mailbox, const RowMap& map, KeyStages<kColumns>& stages,
                       KeyBarriers& barriers, bool leads) {
  Ring<kStages> ring(barriers);
  while (mailbox.has_next()) {
    const Tile tile = mailbox.take();
    KeyWalk walk(call, tile);
    if constexpr (kIsCached) {
      const CachedKeys cached = cached_keys(call, tile);
      PageBoxes ahead(call, cached, walk);
      NO_UNROLL
      for (bool more = true; more;) {
        const TensorRows box = ahead.rows(call, cached);
        const u32 lacking = kIsPaged && leads ? ahead.lacking(call, cached) : 0;
        const int steps = ahead.steps();
        more = walk.more();
        ahead = {call, cached, walk};
        NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          if (leads && !more && step == steps - 1) mailbox.ask_for_next();
          ring.wait_until_free();
          if (lane_index() == 0) {
            if (kIsPaged && leads) barriers.missed[ring.stage()][0] = lacking & PageBoxes::lanes_of(step);
            ring.filled().arrive_and_expect(sizeof(stages[0]));
          }
          if (lane_index() / kBoxes == step)
            box.load_box<kBoxKeys>(stages[ring.stage()], PageBoxes::own_row(), map, 0, ring.filled());
          ring.advance();
        }
      }
    } else {
      NO_UNROLL
      for (bool more = true; more;) {
        const Step step = next_or_outside(walk);
        more = walk.more();
        if (leads && !more) mailbox.ask_for_next();
        ring.wait_until_free();
        if (elect_one()) {
          ring.filled().arrive_and_expect(sizeof(stages[0]));
          key_rows(tile.with_head(kv_head_of(call, tile.head)))
              .load(stages[ring.stage()], map, step.first_column, ring.filled());
        }
        ring.advance();
      }
    }
  }
}
