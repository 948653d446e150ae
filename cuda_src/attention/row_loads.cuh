// How a warpgroup finds and copies the single rows of a KV cache.
//
// A step's keys go in turns of 32, a row to a quad, which copies it in pieces of 64 bytes: a chunk to a lane. Each of
// the quad's lanes looks up the row of one turn for all four.
#pragma once

#include "attention/key_ring.cuh"
#include "attention/kv_cache.cuh"
#include "ptx/cp_async.cuh"

constexpr int kTurnKeys = 32, kKeyTurns = ceil_div(kTileKeys, kTurnKeys);
constexpr int kChunkChannels = 16 / sizeof(CacheElement), kPieceChannels = 4 * kChunkChannels;
static_assert(kKeyTurns <= 4);

DEVICE int row_in_turn() { return threadIdx.x / 4 % kTurnKeys; }
DEVICE int channel_in_piece() { return lane_index() % 4 * kChunkChannels; }
DEVICE int row_to_look_up() { return min(lane_index() % 4 * kTurnKeys + row_in_turn(), kTileKeys - 1); }

struct FoundRow {
  Slot slot;        // of this lane's turn
  bool lacks_page;  // anywhere in the warp
};

// Goes through the steps of a tile, and asks the page table a step ahead. Past the last it finds nothing.
class RowFinder {
 public:
  DEVICE RowFinder(const Attention& call, const Tile& tile, int own_row)
      : call_(call),
        walk_(call, tile),
        cached_(cached_keys(call, tile)),
        table_(opaque_global(pages_of(call, cached_.sequence))),
        own_row_(own_row) {
    // All lanes have the same, but only this shows ptxas that they fit uniform registers.
    cached_.keys = {kHasWindowLeft ? warp_min(cached_.keys.start) : 0, warp_min(cached_.keys.stop)};
    look_ahead();
  }

  DEVICE int head() const { return cached_.head; }

  // Every tile has a first step, even if all of it is hidden.
  DEVICE bool more() const { return more_; }

  DEVICE FoundRow next() {
    const Slot slot = {page_, row_in_page(call_, key())};
    const FoundRow found = {slot, kIsPaged && __any_sync(kAllLanes, is_wanted() && !slot.exists(call_))};
    more_ = walk_.more();
    look_ahead();
    return found;
  }

 private:
  DEVICE int key() const { return first_key_ + own_row_; }
  DEVICE bool is_wanted() const { return kHasWindowLeft ? cached_.keys.holds(key()) : key() < cached_.keys.stop; }

  DEVICE void look_ahead() {
    first_key_ = next_or_outside(walk_).first_column;
    const u32 entry = opaque(u32(divided(key(), call_.by_page_size)));
    const PageNumber* page = opaque_global(table_ + entry * call_.block_table.key_stride);
    __builtin_assume(__isGlobal(page));
    page_ = !is_wanted() ? kNowhere.page : kIsPaged ? *page : cached_.sequence;
  }

  const Attention& call_;
  KeyWalk walk_;
  CachedKeys cached_;
  const PageNumber* table_;
  int own_row_, first_key_;
  PageNumber page_;
  bool more_ = true;
};

// The rows of K or of V. One that was not found arrives as zeros.
template <int kChannels>
class RowSource {
 public:
  static constexpr int kPieces = ceil_div(kChannels, kPieceChannels);

  DEVICE RowSource(const Attention& call, const Tensor& cache, const RowSteps& steps, int warp)
      : call_(call), cache_(cache), steps_(steps), warp_(warp) {}

  // Whether a step has this lane's chunk.
  DEVICE bool has(int turn, int piece) const {
    return ((turn + 1) * kTurnKeys <= kTileKeys || turn * kTurnKeys + 8 * warp_ < kTileKeys) &&
           ((piece + 1) * kPieceChannels <= kChannels || piece * kPieceChannels + channel_in_piece() < kChannels);
  }

  DEVICE void aim_at_head(int head, u32 chunk_bytes) {
    origin_ = opaque_global(reinterpret_cast<const u8*>(cache_row<CacheElement>(cache_, {0, 0}, head)) + chunk_bytes);
  }

  DEVICE void aim_at(Slot slot) {
    const u32 offset = opaque(u32(slot.page) * steps_.page + slot.row * steps_.row);
    offset_ = slot.exists(call_) ? offset : kNoRow;
  }

  // Starts copying a step as one group, each of this lane's chunks to `place(turn, piece)`.
  template <class Place>
  DEVICE void copy(Place place) const {
    UNROLL
    for (int turn = 0; turn < kKeyTurns; ++turn) {
      const u32 offset = __shfl_sync(kAllLanes, offset_, turn, 4);
      const u8* row = origin_ + u64(offset) * steps_.bytes;
      UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        if (has(turn, piece)) cp_async(place(turn, piece), row + 64 * piece, offset != kNoRow && is_stored(piece));
      }
    }
    cp_async_commit();
  }

 private:
  static constexpr u32 kNoRow = ~0u;

  // Head sizes are compiled in steps of 16, so a last chunk of eight channels may be missing.
  DEVICE bool is_stored(int piece) const {
    return kChunkChannels == 16 || piece < kPieces - 1 || piece * kPieceChannels + channel_in_piece() < cache_.channels;
  }

  const Attention& call_;
  const Tensor& cache_;
  const RowSteps& steps_;
  int warp_;
  const u8* origin_;
  u32 offset_;
};
