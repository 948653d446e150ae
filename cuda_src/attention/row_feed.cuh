// How a warpgroup of the Hopper forward kernel fills a ring from a cache that the copy engine cannot put there itself.
//
// All four warps do the same, since every instruction of theirs holds up the attending warps of its scheduler, and the
// slowest of those sets the pace. No warp waits for another's copies.
#pragma once

#include "attention/fp8_feeds.cuh"

// Rows of 16 bits go straight to their stage.
template <int kChannels>
class CopyingFeed : public RowSource<kChannels> {
 public:
  DEVICE CopyingFeed(const LoadingWarp& warp, CacheAccess cache, KeyStages<kChannels>& stages)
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

// The fence that publishes a stage waits for fresh copies. Small heads have no time for that, so in a shared ring the
// copies of V's fp8 rows start after it.
constexpr bool kAsksLate = kHeadSize <= 64 && kValueSize <= 64;

// Fills one ring with the steps of a tile. Where K and V share it, V's feed is the `second`.
// The ring of K `tells` of missing pages.
template <class First, class... Second>
DEVICE void feed_rows(RowFinder finder, Ring<kStages>& ring, KeyBarriers& barriers, bool tells, int warp, First first,
                      Second... second) {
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
    if (elect_one()) ring.filled().arrive();
    ring.advance();
  };

  if constexpr (kIsQuantized && !kLandsBoxes) {
    bool lacks_page = aim_at_next();
    first.ask(), (second.ask(), ...);
    NO_UNROLL
    for (bool more = true; more;) {
      more = finder.more();
      // The wait for the stage is the best time to aim, if registers can keep the offsets while the warp widens.
      const bool lacked_page = lacks_page;
      if constexpr (kLoaderRegisters > 32) lacks_page = aim_at_next();
      take_stage(lacked_page);
      if constexpr (kLoaderRegisters <= 32) lacks_page = aim_at_next();
      first.template fill<sizeof...(second)>(ring.stage());
      first.ask();
      (second.template fill<1>(ring.stage()), ...);
      if constexpr (!kAsksLate) (second.ask(), ...);
      publish();
      if constexpr (kAsksLate) (second.ask(), ...);
    }
    cp_async_wait<0>();  // for the zeros of the step past the last
  } else if constexpr (sizeof...(second) > 0) {
    // A deep ring leaves no wait for a stage, so the warp aims while its copies travel.
    bool lacks_page = aim_at_next();
    NO_UNROLL
    for (bool more = true; more; publish()) {
      more = finder.more();
      take_stage(lacks_page);
      first.fill(ring.stage()), (second.fill(ring.stage()), ...);
      lacks_page = aim_at_next();
      cp_async_wait<0>();
    }
  } else {
    NO_UNROLL
    for (; finder.more(); publish()) {
      take_stage(aim_at_next());
      first.fill(ring.stage());
      if constexpr (!kLandsBoxes) cp_async_wait<0>();
    }
  }
}
