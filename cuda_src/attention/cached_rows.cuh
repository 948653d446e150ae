// The keys of one head of one sequence in a KV cache, for the forward kernel that computes its own addresses.
#pragma once

#include "attention/pages.cuh"
#include "attention/rows.cuh"

// Stands in for `GlobalRows`. Keys before the window, past the length or without a page read as zero.
struct CachedRows {
  const Attention& call;
  const Tensor& cache;
  CachedKeys keys;
  int first_channel, channels;

  DEVICE CachedRows from_channel(int channel) const { return {call, cache, keys, channel, channels - channel}; }

  // Eight threads take a row of a slab, and each of them finds one in eight of their rows for all.
  template <int kRows, int kColumns>
  DEVICE void copy_to(SwizzledTile<Element, kRows, kColumns>& tile, int first) const {
    constexpr int kRowsAtOnce = kThreads / 8, kSlabColumns = 128 / sizeof(Element);
    const int own_row = threadIdx.x / 8, member = threadIdx.x % 8, own_column = member * tile.kChunkColumns;
    Element* destination = opaque(tile.at(own_row, own_column));
    u64 found;
    UNROLL
    for (int turn = 0; turn < ceil_div(kRows, kRowsAtOnce); ++turn) {
      const int row = turn * kRowsAtOnce;
      if (turn % 8 == 0) found = address_of(first + own_row + row + member * kRowsAtOnce);
      const u64 address = __shfl_sync(kAllLanes, found, turn % 8, 8);
      if (row + kRowsAtOnce > kRows && row + own_row >= kRows) continue;
      UNROLL
      for (int column = 0; column < kColumns; column += kSlabColumns) {
        if (column + kSlabColumns > kColumns && column + own_column >= kColumns) break;
        cp_async(destination + column * kRows + row * kSlabColumns,
                 reinterpret_cast<const Element*>(address) + own_column + column,
                 address != 0 && own_column + column < channels);
      }
    }
  }

 private:
  DEVICE u64 address_of(int key) const {
    const Slot slot = keys.slot(call, key);
    return slot.exists(call) ? reinterpret_cast<u64>(cache_row<Element>(cache, slot, keys.head) + first_channel) : 0;
  }
};

// Like `columns_for`, whether the keys lie in a cache or not.
DEVICE auto keys_for(const Attention& call, const Tile& tile) {
  if constexpr (kIsCached) {
    struct {
      CachedRows scoring, weighing;
    } rows = {{call, call.k, cached_keys(call, tile), 0, kLacksChannels ? call.k.channels : kHeadSize},
              {call, call.v, cached_keys(call, tile), 0, kLacksChannels ? call.v.channels : kValueSize}};
    return rows;
  } else {
    return columns_for<false>(call, tile);
  }
}
