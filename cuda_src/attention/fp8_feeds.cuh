// How fp8 rows reach a stage of the Hopper forward kernel. They land in shared memory, and the warp that asked for them
// widens them.
#pragma once

#include "attention/row_loads.cuh"
#include "tile/tensor_rows.cuh"

template <int kChannels, int kTurns = kKeyTurns>
DEVICE bool is_stub(int piece) {
  return kHasStubs<kChannels, kTurns> && piece == kRowPieces<kChannels> - 1;
}

// Widens this thread's chunks of a step, which lie at `landed(turn, piece)`. Those past the end of a row go along,
// which is faster than skipping them. They fill a part of the stage's last slab that no product reads.
template <int kTurns, int kChannels, class Landed>
DEVICE void widen_step(SwizzledTile<Factor, kTileKeys, kChannels>& stage, const LoadingWarp& warp, Landed landed) {
  constexpr int kPieces = kRowPieces<kChannels>, kItems = kTurns * kPieces;
  auto has = [&](int item) {
    const int turn = item / kPieces;
    return item < kItems && has_turn(warp.index, turn) && !(is_stub<kChannels, kTurns>(item % kPieces) && turn % 2);
  };
  Chunk chunks[kLandedChunks];
  auto read = [&](int item) {
    if (has(item)) chunks[item % kLandedChunks] = *landed(item / kPieces, item % kPieces);
  };
  UNROLL
  for (int item = 0; item < kLandedChunks; ++item) read(item);
  const u32 own = shared_address(&stage) + warp.own.stage, stub = shared_address(&stage) + warp.own.stub.stage;
  // Piece p goes p slabs past `later`. If a lead put piece 0 in the last slab, piece 1 must wrap to the first.
  u32 later = own;
  if constexpr (kHasLead<kChannels>) {
    later -= sizeof(stage);
    pin(later);  // or the choice takes a register through the loop
    later = warp.own.stage < sizeof(stage.slabs[0]) ? own : later;
  }
  UNROLL
  for (int item = 0; item < kItems; ++item) {
    const Chunk chunk = chunks[item % kLandedChunks];
    const int piece = item % kPieces;
    const u32 first = is_stub<kChannels, kTurns>(piece) ? stub : piece > 0 ? later : own;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      void* wide = stage.moved(first, rows_to_turn(item / kPieces), piece * kPieceChannels + 8 * half);
      if (has(item)) *static_cast<Chunk*>(wide) = widen_eight(chunk[2 * half], chunk[2 * half + 1]);
    }
    read(item + kLandedChunks);
  }
}

// Single rows land `kLandedSteps` early. Each thread widens its own, and only then may ask for others in their place.
// A later turn's stub lands with the lane that widens it.
template <int kChannels, int kFirstPiece, int kTurns = kKeyTurns>
class Fp8RowFeed : public RowSource<kChannels, kTurns> {
  using Stage = SwizzledTile<Factor, kTileKeys, kChannels>;

 public:
  DEVICE Fp8RowFeed(LoadingWarp& warp, CacheAccess cache, Stage* stages)
      : RowSource<kChannels, kTurns>(warp, cache), stages_(stages) {}

  DEVICE void ask(int stage) const {
    u32 own = own_landing(stage);
    pin(own);  // or each place takes a register through the loop
    if constexpr (kHasStubs<kChannels, kTurns>) __syncwarp();
    this->copy([&](int turn, int piece) {
      constexpr u32 kToWidener = (kStubTwist * kRowLanes + 2) * sizeof(Chunk);
      return is_stub<kChannels>(piece) && turn % 2 ? landed(own ^ kToWidener, turn - 1, piece)
                                                   : landed(own, turn, piece);
    });
  }

  // `kLater` groups of copies have been started since this feed's.
  template <int kLater>
  DEVICE void fill(int stage) const {
    cp_async_wait<kLater>();
    if constexpr (kHasStubs<kChannels, kTurns>) __syncwarp();
    widen_step<kTurns>(stages_[stage], warp_,
                       [&](int turn, int piece) { return landed(own_landing(stage), turn, piece); });
  }

 protected:
  using RowSource<kChannels, kTurns>::warp_;
  Stage* stages_;

 private:
  DEVICE u32 own_landing(u32 stage) const {
    return warp_.own.landing + stage % kLandedSteps * u32(sizeof(Landing::chunks[0]));
  }

  static DEVICE Chunk* landed(u32 own, int turn, int piece) {
    return static_cast<Chunk*>(shared_pointer(own)) + 4 * ((kFirstPiece + piece) * kTileKeys + turn * kTurnKeys);
  }
};

// Boxes are asked for as soon as they are aimed at. One that was not found arrives as zeros.
template <int kChannels, int kFirstPiece>
class Fp8BoxFeed {
  using Boxes = SwizzledTile<CacheElement, kTileKeys, kChannels>;
  static_assert(kFirstPiece % 2 == 0 && kTileKeys == 4 * kWarpBoxes * kBoxKeys);

 public:
  DEVICE Fp8BoxFeed(LoadingWarp& warp, CacheAccess cache, KeyStages<kChannels>& stages)
      : warp_(warp), map_(cache.map), stages_(stages) {}

  DEVICE void aim_at_head(int head) { head_ = head; }

  DEVICE void aim_at(const RowFinder& finder) const {
    Boxes& boxes = reinterpret_cast<Boxes&>(warp_.landing.chunks[0][kFirstPiece]);
    Barrier& arrival = warp_.arrivals.filled();
    if (elect_one()) {
      arrival.arrive_and_expect(sizeof(boxes) / 4);
      UNROLL
      for (int box = 0; box < kWarpBoxes; ++box) {
        const Slot slot = finder.slot(box);
        const bool exists = slot.exists(warp_.call);
        const TensorRows rows = {exists ? int(slot.page) : 0, head_, exists ? slot.row : 0,
                                 exists ? finder.rows_left(box) : 0};
        rows.load_box<kBoxKeys>(boxes, warp_.own.row + 4 * kBoxKeys * box, map_, 0, arrival);
      }
    }
    __syncwarp();
  }

  DEVICE void fill(int stage) const {
    warp_.arrivals.wait_until_filled();
    widen_step<kKeyTurns>(stages_[stage], warp_, [&](int turn, int piece) {
      const int channel = (kFirstPiece + piece) * kPieceChannels;
      const u32 first = is_stub<kChannels>(piece) ? warp_.own.stub.landing : warp_.own.landing;
      return static_cast<Chunk*>(Boxes::moved(first, rows_to_turn(turn), channel));
    });
    warp_.arrivals.advance();
  }

 private:
  LoadingWarp& warp_;
  const RowMap& map_;
  KeyStages<kChannels>& stages_;
  int head_;
};
