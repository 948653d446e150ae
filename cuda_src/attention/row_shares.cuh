// Which bytes of a step each thread has, where a whole warpgroup loads a KV cache.
//
// A step's keys go in turns, a row to four or eight lanes, which take it in pieces: a chunk to a lane. Each of these
// lanes looks up the row of one turn for all of them. Where the copy engine brings fp8 rows, a warp's rows of one or
// more turns are adjacent and make a run. That is a box, which all lanes look up.
#pragma once

#include "attention/key_ring.cuh"
#include "attention/kv_cache.cuh"
#include "ptx/wgmma.cuh"

using Chunk = Vector<u32, 4>;

// Eight lanes take twice the shuffles, but ask memory half as often. That pays for long rows in a large pool.
constexpr int kRowLanes = !kIsQuantized && (kHeadSize > 160 || kValueSize > 160) ? 8 : 4;

constexpr int kTurnKeys = 128 / kRowLanes, kKeyTurns = ceil_div(kTileKeys, kTurnKeys);
constexpr int kChunkChannels = 16 / sizeof(CacheElement), kPieceChannels = kRowLanes * kChunkChannels;
constexpr int kPieceBytes = kRowLanes * sizeof(Chunk);
static_assert(kKeyTurns <= kRowLanes);

constexpr int kRunKeys = kLandsBoxes ? kBoxKeys : 8;
constexpr int kRunTurns = kRunKeys / 8, kWarpBoxes = kKeyTurns / kRunTurns;
static_assert(!kLandsBoxes || (kLoaders == 2 && kLandedSteps == 1));
static_assert(kStages % kLandedSteps == 0);

template <int kChannels>
constexpr int kRowPieces = ceil_div(kChannels, kPieceChannels);

// A row's lead is its address modulo the bytes of a piece. A copy is fastest if it takes an aligned piece and keeps it
// whole, so fp8 rows of these sizes land after their lead, and wrap around: of 240 channels after a lead of 48, the
// last 32 land first. Other sizes gain too little or lack the registers, as 112 does beside wide page numbers.
// K and V have different leads, and so need a warpgroup each.
template <int kChannels>
constexpr bool kHasLead = kIsQuantized && !kLandsBoxes && kLoaders == 2 &&
                          (kChannels == 208 || kChannels == 240 || (kChannels == 112 && sizeof(PageNumber) < 8));
constexpr int kLongestLead = kPieceBytes - sizeof(Chunk);  // and the mask of any

// In the landing, where boxes take whole slabs of two pieces.
template <int kChannels>
constexpr int kLandedPieces = kRowPieces<kChannels> + (kLandsBoxes && kRowPieces<kChannels> % 2);

// A last piece of fp8 that needs only half a quad is a stub. Two turns widen theirs at once: the upper half of each
// quad takes a stub of the later turn, from the row `^ kStubTwist`, which keeps it off the banks of the others.
template <int kChannels, int kTurns = kKeyTurns>
constexpr bool kHasStubs = kIsQuantized && !kHasLead<kChannels> && kTurns > 1 && kTileKeys % (2 * kTurnKeys) == 0 &&
                           (kChannels - 1) % kPieceChannels < 32;
constexpr int kStubTwist = 6;

// Two neighbouring quads share a pass of shared memory. Rows r and r ^ 5 keep them on different banks, both where they
// read a swizzled box and where they write a stage.
DEVICE int row_in_first_turn() {
  const int group = threadIdx.x / kRowLanes % kTurnKeys;
  if constexpr (kLandsBoxes) return group / 8 * kRunKeys + (group % 8 / 2 ^ group % 2 * 5);
  return group;
}

// From there to its row in a later turn. A warp works through one run before it skips those of the other three.
DEVICE int rows_to_turn(int turn) { return turn / kRunTurns * kRunTurns * kTurnKeys + turn % kRunTurns * 8; }

DEVICE int channel_in_piece() { return lane_index() % kRowLanes * kChunkChannels; }

// Where in two turns' rows a thread's chunk lies.
struct Spot {
  int row, channel;
};

DEVICE Spot usual_spot() { return {row_in_first_turn(), channel_in_piece()}; }

DEVICE Spot stub_spot() {
  const auto [row, channel] = usual_spot();
  return channel < 32 ? Spot{row, channel} : Spot{(row ^ kStubTwist) + rows_to_turn(1), channel - 32};
}

DEVICE int row_to_look_up() {
  if constexpr (kLandsBoxes) return warp_index() % 4 * kBoxKeys;
  return min(lane_index() % kRowLanes * kTurnKeys + row_in_first_turn(), kTileKeys - 1);
}

// Whether a step has this warp's rows of a turn.
DEVICE bool has_turn(int warp, int turn) {
  return (turn + 1) * kTurnKeys <= kTileKeys || turn * kTurnKeys + kTurnKeys / 4 * warp < kTileKeys;
}

// Whether a row has this lane's chunk of a piece.
template <int kChannels>
DEVICE bool has_chunk(int piece) {
  return (piece + 1) * kPieceChannels <= kChannels || piece * kPieceChannels + channel_in_piece() < kChannels;
}

// Where each step of fp8 waits to be widened: the pieces of K, and then those of V. Single rows lie by thread, and
// boxes as a swizzled tile.
struct alignas(1024) Landing {
  Chunk chunks[kLandedSteps][kLandedPieces<kHeadSize> + kLandedPieces<kValueSize>][4 * kTileKeys];
  RingBarriers<1> arrivals[8];  // of each warp's boxes: V's warps, and then K's

  DEVICE void initialize() {
    for (RingBarriers<1>& barriers : arrivals) barriers.initialize(1, 1);
  }

  DEVICE u32 own_address(Spot spot) {
    auto& boxes = reinterpret_cast<SwizzledTile<CacheElement, kTileKeys, kHeadSize>&>(chunks);
    if constexpr (kLandsBoxes) return shared_address(boxes.at(spot.row, spot.channel));
    return shared_address(chunks) + threadIdx.x % 128 * sizeof(Chunk);
  }
};

// Unless what a thread has for itself passes through a shuffle, ptxas works it out anew in every step.
DEVICE u32 kept(u32 value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// Of a thread's first chunk.
struct Places {
  u32 landing;  // an address
  u32 stage;    // in bytes from the start of any

  DEVICE Places(Spot spot, Landing& landing, SwizzledTile<Factor, kTileKeys, kHeadSize>& any)
      : landing(kept(landing.own_address(spot))),
        stage(kept(shared_address(any.at(spot.row, spot.channel)) - shared_address(&any))) {}
};

struct OwnPlaces : Places {
  static constexpr bool kAnyStubs = kHasStubs<kHeadSize> || kHasStubs<kValueSize>;

  u32 row;  // to look up
  Places stub;

  // The turn at `first_row` changes places with the first.
  DEVICE OwnPlaces(Landing& landing, SwizzledTile<Factor, kTileKeys, kHeadSize>& any, int first_row)
      : Places({usual_spot().row ^ first_row, usual_spot().channel}, landing, any),
        row(kept(row_to_look_up() ^ first_row)),
        stub(*this) {
    if constexpr (kAnyStubs) stub = {stub_spot(), landing, any};
  }

  // Moves `stage` to the channels that land at this thread's first place. Inside the lead, those are of the last slab.
  template <int kChannels>
  DEVICE void follow(u32 lead) {
    constexpr u32 kPadded = kRowPieces<kChannels> * kPieceChannels;
    const u32 first_row = stage / 128 % kTileKeys, channel = (chunk_bytes() + kPadded - lead) % kPadded;
    stage = kept(SwizzledTile<Factor, kTileKeys, kChannels>::offset_of(first_row, channel));
  }

  // A chunk's place in its piece, without a register.
  DEVICE u32 chunk_bytes() const { return landing % kPieceBytes; }

  // Call it for each tile, or all that follows from them takes registers too. With two landed steps and no window,
  // pinning `landing` makes ptxas 13.4 and later spill.
  DEVICE void renew() {
    pin(row);
    if constexpr (kLandedSteps == 1 || kHasWindowLeft) pin(landing);
    pin(stage);
    if constexpr (kAnyStubs) pin(stub.stage);
    if constexpr (kAnyStubs && kLandsBoxes) pin(stub.landing);
  }
};

// What the feeds of one warp share.
struct LoadingWarp {
  const Attention& call;
  int index;  // in its warpgroup
  Landing& landing;
  Ring<1> arrivals;
  OwnPlaces own;
};

// K or V, with the means to reach its rows and its boxes.
struct CacheAccess {
  const Tensor& tensor;
  const RowSteps& steps;
  const RowMap& map;
};
