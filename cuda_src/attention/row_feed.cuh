// How a warpgroup of the Hopper forward kernel fills a ring from a cache that the copy engine cannot serve.
//
// All four warps do the same, since every instruction of theirs holds up the attending warps of its scheduler, and the
// slowest of those sets the pace. No thread waits for another's copies.
#pragma once

#include "attention/row_loads.cuh"
#include "ptx/wgmma.cuh"

using Chunk = Vector<u32, 4>;

// Where a step of fp8 rows waits to be widened: the pieces of K, and then those of V.
struct alignas(128) Landing {
  Chunk chunks[RowSource<kHeadSize>::kPieces + RowSource<kValueSize>::kPieces][4 * kTileKeys];
};

// What a thread has for itself in every step. Unless these pass through a shuffle, ptxas works them out anew each time.
struct OwnPlaces {
  u32 row;      // to look up
  u32 landing;  // the address of its first chunk in the landing
  u32 stage;    // the place of that chunk in any stage, in bytes from its start

  DEVICE OwnPlaces(const void* first_landing, SwizzledTile<Factor, kTileKeys, kHeadSize>& any)
      : row(kept(row_to_look_up())),
        landing(kept(shared_address(first_landing) + threadIdx.x % 128 * sizeof(Chunk))),
        stage(kept(shared_address(any.at(row_in_turn(), channel_in_piece())) - shared_address(&any))) {}

  // Call it for each tile, or all that follows from them takes registers too.
  DEVICE void renew() { pin(row), pin(landing), pin(stage); }

  static DEVICE u32 kept(u32 value) { return __shfl_sync(kAllLanes, value, lane_index()); }
};

// Rows of 16 bits go straight to their stage.
template <int kChannels>
class CopyingFeed : public RowSource<kChannels> {
 public:
  DEVICE CopyingFeed(RowSource<kChannels> source, KeyStages<kChannels>& stages, const OwnPlaces& own)
      : RowSource<kChannels>(source), stages_(stages), own_(own) {}

  DEVICE void fill(int stage) const {
    const u32 first = shared_address(&stages_[stage]) + own_.stage;
    this->copy([&](int turn, int piece) { return stages_->moved(first, turn * kTurnKeys, piece * kPieceChannels); });
  }

 private:
  KeyStages<kChannels>& stages_;
  const OwnPlaces& own_;
};

// Rows of fp8 land a step early. Each thread widens its own into their stage, and then asks for those of the next step.
template <int kChannels, int kFirstPiece>
class WideningFeed : public RowSource<kChannels> {
  using Source = RowSource<kChannels>;
  using Source::kPieces;

 public:
  DEVICE WideningFeed(Source source, KeyStages<kChannels>& stages, const OwnPlaces& own)
      : Source(source), stages_(stages), own_(own) {}

  DEVICE void ask() const {
    u32 own = own_.landing;
    pin(own);  // or each place takes a register through the loop
    this->copy([&](int turn, int piece) { return landed(own, turn, piece); });
  }

  // `kLater` groups of copies have been started since this feed's.
  template <int kLater>
  DEVICE void fill(int stage) const {
    Chunk chunks[kReadAhead];
    auto read = [&](int item) {
      if (has(item)) chunks[item % kReadAhead] = *landed(own_.landing, item / kPieces, item % kPieces);
    };
    cp_async_wait<kLater>();
    UNROLL
    for (int item = 0; item < kReadAhead; ++item) read(item);
    const u32 first = shared_address(&stages_[stage]) + own_.stage;
    UNROLL
    for (int item = 0; item < kKeyTurns * kPieces; ++item) {
      const Chunk chunk = chunks[item % kReadAhead];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        void* wide = stages_->moved(first, item / kPieces * kTurnKeys, item % kPieces * kPieceChannels + 8 * half);
        if (has(item)) *static_cast<Chunk*>(wide) = widen_eight(chunk[2 * half], chunk[2 * half + 1]);
      }
      read(item + kReadAhead);
    }
    ask();
  }

 private:
  // As many chunks as fit the registers beside what finds the rows.
  static constexpr bool kFindsMore = kPacked || kHasWindowLeft || sizeof(PageNumber) == 8;
  static constexpr int kReadAhead = kLoaderRegisters < 40 ? 1 : 3 - kFindsMore;

  static DEVICE Chunk* landed(u32 own, int turn, int piece) {
    return static_cast<Chunk*>(shared_pointer(own)) + 4 * ((kFirstPiece + piece) * kTileKeys + turn * kTurnKeys);
  }

  DEVICE bool has(int item) const { return item < kKeyTurns * kPieces && Source::has(item / kPieces, item % kPieces); }

  KeyStages<kChannels>& stages_;
  const OwnPlaces& own_;
};

template <int kChannels, int kFirstPiece>
using RowFeed = Either<kIsQuantized, WideningFeed<kChannels, kFirstPiece>, CopyingFeed<kChannels>>;

// Fills one ring with the steps of a tile. Where K and V share it, there are two feeds.
// The ring of K `tells` of missing pages.
template <class... Feeds>
DEVICE void feed_rows(RowFinder finder, const OwnPlaces& own, Ring<kStages>& ring, KeyBarriers& barriers, bool tells,
                      int warp, Feeds... feeds) {
  (feeds.aim_at_head(finder.head(), own.landing % 64), ...);  // a chunk's place in its piece, without a register
  auto aim_at_next = [&] {
    const FoundRow found = finder.next();
    (feeds.aim_at(found.slot), ...);
    return found.lacks_page;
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

  if constexpr (kIsQuantized) {
    bool lacks_page = aim_at_next();
    (feeds.ask(), ...);
    NO_UNROLL
    for (bool more = true; more; publish()) {
      more = finder.more();
      const bool next_lacks_page = aim_at_next();
      take_stage(lacks_page);
      (feeds.template fill<sizeof...(feeds) - 1>(ring.stage()), ...);
      lacks_page = next_lacks_page;
    }
    cp_async_wait<0>();  // for the zeros of the step past the last
  } else {
    NO_UNROLL
    for (; finder.more(); publish()) {
      take_stage(aim_at_next());
      (feeds.fill(ring.stage()), ...);
      cp_async_wait<0>();
    }
  }
}
