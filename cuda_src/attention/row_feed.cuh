// How a warpgroup of the Hopper forward kernel fills a ring from a cache that the copy engine cannot put there itself.
//
// All four warps do the same, since every instruction of theirs holds up the attending warps of its scheduler, and the
// slowest of those sets the pace. No warp waits for another's copies.
#pragma once

#include "attention/pair_feed.cuh"

// Rows of 16 bits go straight to their stage.
template <int kChannels>
class CopyingFeed : public RowSource<kChannels> {
 public:
  DEVICE CopyingFeed(LoadingWarp& warp, CacheAccess cache, KeyStages<kChannels>& stages)
      : RowSource<kChannels>(warp, cache), stages_(stages) {}

  DEVICE void fill(int stage) const {
    const u32 first = shared_address(&stages_[stage]) + this->warp_.own.stage;
    this->copy([&](int turn, int piece) { return stages_->moved(first, turn * kTurnKeys, piece * kPieceChannels); });
  }

 private:
  KeyStages<kChannels>& stages_;
};

template <int kChannels, int kFirstPiece>
using Fp8Feed = Either<kLandsBoxes, Fp8BoxFeed<kChannels, kFirstPiece>, Fp8RowFeed<kChannels, kFirstPiece>>;

template <int kChannels, int kFirstPiece>
using RowFeed = Either<kIsQuantized, Fp8Feed<kChannels, kFirstPiece>, CopyingFeed<kChannels>>;

using KeyFeed = Either<kIsPaired, PairFeed, RowFeed<kHeadSize, 0>>;
using ValueFeed = RowFeed<kValueSize, kLandedPieces<kHeadSize>>;

// Fills one ring with the steps of a tile. Where K and V share it, V's feed is the `second`.
// The ring of K `tells` of missing pages. `started()` may wait while the first step is looked up or on its way.
template <class Started, class First, class... Second>
DEVICE void feed_rows(RowFinder finder, Ring<kStages>& ring, KeyBarriers& barriers, bool tells, int warp,
                      Started started, First first, Second... second) {
  first.aim_at_head(finder.head()), (second.aim_at_head(finder.head()), ...);
  auto aim_at_next = [&] {
    const bool lacks_page = finder.lacks_page();
    first.aim_at(finder), (second.aim_at(finder), ...);
    finder.advance();
    return lacks_page;
  };
  auto take_stage = [&](bool lacks_page) {
    ring.wait_until_free();
    if (kIsPaged && tells) barriers.missed[ring.stage()][warp] = lacks_page;
  };
  auto publish = [&] {
    fence_async_proxy();
    __syncwarp();
    if constexpr (kSame<First, PairFeed>) {
      if (elect_one()) first.hand_over(ring.stage(), ring.filled());
    } else {
      if (elect_one()) ring.filled().arrive();
    }
    ring.advance();
  };

  if constexpr (kIsQuantized && !kLandsBoxes) {
    bool lacks_page = aim_at_next();
    first.ask(ring.stage()), (second.ask(ring.stage()), ...);
    started();
    NO_UNROLL
    for (bool more = true; more; publish()) {
      constexpr bool kAsksEarly = kLandedSteps == 2;
      // The wait for the stage is the best time to aim, if registers can keep the offsets until they are used.
      constexpr bool kAimsEarly = kAsksEarly || kLoaderRegisters > 32;
      const bool lacked_page = lacks_page;
      const int stage = ring.stage();
      more = finder.more();
      if constexpr (kAimsEarly) lacks_page = aim_at_next();
      if constexpr (kAsksEarly) first.ask(stage ^ 1), (second.ask(stage ^ 1), ...);
      take_stage(lacked_page);
      if constexpr (!kAimsEarly) lacks_page = aim_at_next();
      first.template fill<kAsksEarly + sizeof...(second)>(stage);
      if constexpr (!kAsksEarly) first.ask(stage);
      (second.template fill<kAsksEarly + 1>(stage), ...);
      if constexpr (!kAsksEarly) (second.ask(stage), ...);
    }
    cp_async_wait<0>();  // for the zeros of the step past the last
  } else if constexpr (sizeof...(second) > 0) {
    // A deep ring leaves no wait for a stage, so the warp aims while its copies travel.
    bool lacks_page = aim_at_next();
    started();
    NO_UNROLL
    for (bool more = true; more; publish()) {
      more = finder.more();
      take_stage(lacks_page);
      first.fill(ring.stage()), (second.fill(ring.stage()), ...);
      lacks_page = aim_at_next();
      cp_async_wait<0>();
    }
  } else {
    started();
    NO_UNROLL
    for (; finder.more(); publish()) {
      take_stage(aim_at_next());
      first.fill(ring.stage());
      if constexpr (!kLandsBoxes) cp_async_wait<0>();
    }
  }
}

// Hands the attending warps a stage with nothing in it.
DEVICE void lend_stage(Ring<kStages>& ring) {
  ring.wait_until_free();
  __syncwarp();
  if (elect_one()) ring.filled().arrive();
  ring.advance();
}
