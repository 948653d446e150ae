// How a warpgroup finds the rows of a KV cache, and copies single ones.
#pragma once

#include "attention/row_shares.cuh"
#include "ptx/cp_async.cuh"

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

  // Of this lane's row, or of one of the warp's boxes.
  DEVICE Slot slot(int box = 0) const { return {pages_[box], row_of(key(box))}; }
  DEVICE int rows_left(int box) const { return cached_.keys.stop - key(box); }

  // Anywhere in the warp.
  DEVICE bool lacks_page() const {
    bool lacks = false;
    UNROLL
    for (int box = 0; box < kLookups; ++box) lacks |= is_wanted(box) && !slot(box).exists(call_);
    return kIsPaged && (kLandsBoxes ? lacks : __any_sync(kAllLanes, lacks));
  }

  DEVICE void advance() {
    more_ = walk_.more();
    look_ahead();
  }

 private:
  static constexpr int kLookups = kLandsBoxes ? kWarpBoxes : 1;

  // Pages whose size is a power of two need no multiplication to 64 bits; see `advanced`.
  DEVICE int entry_of(int key) const {
    return kKnowsPageSize ? u32(key) >> kPageShift : opaque(u32(divided(key, call_.by_page_size)));
  }
  DEVICE int row_of(int key) const { return kKnowsPageSize ? u32(key) % (1u << kPageShift) : row_in_page(call_, key); }

  DEVICE int key(int box) const { return first_key_ + own_row_ + 4 * kBoxKeys * box; }

  DEVICE bool is_wanted(int box) const {
    return kHasWindowLeft ? cached_.keys.meets({key(box), key(box) + kBoxKeys}) : key(box) < cached_.keys.stop;
  }

  DEVICE void look_ahead() {
    first_key_ = next_or_outside(walk_).first_column;
    UNROLL
    for (int box = 0; box < kLookups; ++box) {
      const int offset = u32(entry_of(key(box))) * u32(call_.block_table.key_stride);
      const PageNumber* page = advanced<sizeof(PageNumber) == 8 ? 3 : 2>(table_, offset);
      __builtin_assume(__isGlobal(page));
      pages_[box] = !is_wanted(box) ? kNowhere.page : kIsPaged ? *page : cached_.sequence;
    }
  }

  const Attention& call_;
  KeyWalk walk_;
  CachedKeys cached_;
  const PageNumber* table_;
  int own_row_, first_key_;
  PageNumber pages_[kLookups];
  bool more_ = true;
};

// The rows of K or of V in a step's first `kTurns`. One that was not found arrives as zeros.
template <int kChannels, int kTurns = kKeyTurns>
class RowSource {
 public:
  DEVICE RowSource(LoadingWarp& warp, CacheAccess cache) : warp_(warp), cache_(cache.tensor), steps_(cache.steps) {}

  // All rows are copied as if they had the first one's lead. Where they do not, that costs only time.
  DEVICE void aim_at_head(int head) {
    const CacheElement* first = cache_row<CacheElement>(cache_, {0, 0}, head);
    lead_ = kHasLead<kChannels> ? reinterpret_cast<u64>(first) & kLongestLead : 0;
    origin_ = opaque_global(reinterpret_cast<const u8*>(first) - lead_ + warp_.own.chunk_bytes());
    if constexpr (kHasLead<kChannels>) warp_.own.follow<kChannels>(lead_);
  }

  DEVICE void aim_at(const RowFinder& finder) {
    const Slot slot = finder.slot();
    const u32 offset = opaque(u32(slot.page) * steps_.page + slot.row * steps_.row);
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn)
      offsets_[turn] = __shfl_sync(kAllLanes, slot.exists(warp_.call) ? offset : kNoRow, turn, kRowLanes);
  }

  // Starts copying a step as one group, each of this lane's chunks to `place(turn, piece)`.
  template <class Place>
  DEVICE void copy(Place place) const {
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const u32 offset = offsets_[turn];
      const u8* row = advanced<kRowShift>(origin_, offset);
      UNROLL
      for (int piece = 0; piece < kCopiedPieces; ++piece) {
        if (has_turn(warp_.index, turn) && is_in_row(piece))
          cp_async(place(turn, piece % kPieces), row + kPieceBytes * piece, offset != kNoRow && is_stored(piece));
      }
    }
    cp_async_commit();
  }

 protected:
  LoadingWarp& warp_;

 private:
  static constexpr int kPieces = kRowPieces<kChannels>;
  static constexpr int kCopiedPieces = kRowPieces<kChannels + kHasLead<kChannels> * kLongestLead>;
  static constexpr u32 kNoRow = ~0u;

  // Whether this lane's chunk of a piece lies neither past the row's end nor in the lead, where the channel wraps.
  DEVICE bool is_in_row(int piece) const {
    if constexpr (!kHasLead<kChannels>) return has_chunk<kChannels>(piece);
    const bool is_inner = piece > 0 && (piece + 1) * kPieceBytes <= kChannels;
    return is_inner || piece * kPieceBytes + warp_.own.chunk_bytes() - lead_ < kChannels;
  }

  // Head sizes are compiled in steps of 16, so a last chunk of eight channels may be missing.
  DEVICE bool is_stored(int piece) const {
    return kChunkChannels == 16 || piece < kPieces - 1 || piece * kPieceChannels + channel_in_piece() < cache_.channels;
  }

  const Tensor& cache_;
  const RowSteps& steps_;
  const u8* origin_;
  u32 lead_;
  u32 offsets_[kTurns];
};
