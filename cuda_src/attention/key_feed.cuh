// How the loading warps of the Hopper forward kernel fill its rings of keys and values.
//
// A feeding warp starts the loads. Small pages and fp8 do not land ready for wgmma, so finishing warps take over: one
// fences the small pages of both rings, and `kWideningWarps` for each ring widen fp8.
#pragma once

#include "attention/page_loads.cuh"
#include "attention/persistent.cuh"
#include "attention/walk.cuh"
#include "attention/widening.cuh"

constexpr int kFinishingWarps = kIsQuantized ? 2 * kWideningWarps : kLoadsRows;
constexpr int kWideningLoads = kLoaderRegisters / 4 - 2;  // in flight: as many as do not spill

using KeyWalk = Walk<false, kTileQueries, kTileKeys>;

struct KeyBarriers : RingBarriers<kStages> {
  Barrier landed[kStages];  // for the finishing warps
  bool lacks_page[kStages];

  DEVICE void initialize(int reading_warps) {
    RingBarriers::initialize(max(kWideningWarps, 1), reading_warps);
    for (int stage = 0; kFinishingWarps && stage < kStages; ++stage) landed[stage].initialize(PageLoad::kArrivals);
  }
};

// One warp's place in the ring of K or of V.
template <int kColumns>
struct Feed {
  using Stage = SwizzledTile<Factor, kTileKeys, kColumns>;

  const Tensor& tensor;
  const RowMap& map;
  Stage (&stages)[kStages];
  KeyBarriers& barriers;
  Ring<kStages> ring{barriers};

  DEVICE void load(const Attention& call, const Tile& tile, Step step) {
    ring.wait_until_free();
    if (elect_one()) {
      ring.filled().arrive_and_expect(sizeof(Stage));
      key_rows(tile.with_head(kv_head_of(call, tile.head)))
          .load(stages[ring.stage()], map, step.first_column, ring.filled());
    }
    ring.advance();
  }

  DEVICE void load(const PageLoad& pages, int step, bool lacks_page) {
    ring.wait_until_free();
    if (kIsPaged && lane_index() == 0) barriers.lacks_page[ring.stage()] = lacks_page;
    pages.load(landing_of(stages[ring.stage()]), map, kFinishingWarps ? barriers.landed[ring.stage()] : ring.filled(),
               step);
    ring.advance();
  }

  // Readies a stage for wgmma.
  DEVICE void finish(int warp) {
    ring.wait_for(barriers.landed);
    if constexpr (kIsQuantized) widen_in_place<kWideningWarps, kWideningLoads>(stages[ring.stage()], warp);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) ring.filled().arrive();
    ring.advance();
  }
};

// `others` get the first feed's boxes of a cache. Rows cannot be shared so, since they hold its tensor's offsets.
template <class First, class... Others>
DEVICE void load_key_tiles(const Attention& call, Mailbox mailbox, bool asks, First feed, Others... others) {
  while (mailbox.has_next()) {
    const Tile tile = mailbox.take();
    KeyWalk walk(call, tile);
    if constexpr (kIsCached) {
      const CachedKeys cached = cached_keys(call, tile);
      PageEntries ahead(call, cached, walk);
      NO_UNROLL
      for (bool more = true; more;) {
        const PageLoad pages(call, feed.tensor, cached, ahead);
        const u32 lacking = kIsPaged ? ahead.lacking(call, cached) : 0;
        const int steps = ahead.steps();
        more = walk.more();
        ahead = {call, cached, walk};
        NO_UNROLL
        for (int step = 0; step < steps; ++step) {
          if (asks && !more && step == steps - 1) mailbox.ask_for_next();
          const bool lacks_page = lacking & PageEntries::lanes_of(step);
          feed.load(pages, step, lacks_page), (others.load(pages, step, lacks_page), ...);
        }
      }
    } else {
      NO_UNROLL
      for (bool more = true; more;) {
        const Step step = next_or_outside(walk);
        more = walk.more();
        if (asks && !more) mailbox.ask_for_next();
        feed.load(call, tile, step);
      }
    }
  }
}

template <class... Feeds>
DEVICE void finish_key_tiles(const Attention& call, Mailbox mailbox, int warp, Feeds... feeds) {
  while (mailbox.has_next()) {
    KeyWalk walk(call, mailbox.take());
    NO_UNROLL
    for (bool more = true; more; more = walk.more()) walk.next(), (feeds.finish(warp), ...);
  }
}
