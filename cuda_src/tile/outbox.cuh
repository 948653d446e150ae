// A warp's way out for 16 rows of results: it leaves them in shared memory, and the copy engine takes them from there.
#pragma once

#include "ptx/mma.cuh"
#include "tile/tensor_rows.cuh"
#include "tile/warpgroup.cuh"

// Writes up to `kWidth` columns of a fragment, from `first` on, as the strip'th 16 rows of a tile.
template <int kRows, int kWidth, int kColumns>
DEVICE void store_shared(SwizzledTile<Element, kRows, kWidth>& tile, u32 strip, const RoundedFragment<kColumns>& values,
                         int first = 0) {
  const u32 own = shared_address(tile.at(lane_index() % 16, lane_index() / 16 * 8));
  UNROLL
  for (int column = 0; column < kWidth && first + column < kColumns; column += 16) {
    store_matrices(tile.moved(own, strip * kStripRows, column), values.steps[(first + column) / 16]);
  }
}

// Wider results go `kWidth` columns at a time. The warp must call `bulk_wait_read` before it exits.
template <int kWidth>
struct Outbox {
  SwizzledTile<Element, kStripRows, kWidth> tile;

  // The map's boxes have 16 rows. `first_row` is a multiple of 16. `meanwhile()`, if given, runs before the last
  // columns wait for the outbox.
  template <int kColumns, class... Work>
  DEVICE void send(const Fragment<kColumns>& fragment, const RowMap& map, const TensorRows& rows, int first_row,
                   Work... meanwhile) {
    UNROLL
    for (int first = 0; first < kColumns; first += kWidth) {
      RoundedFragment<kColumns> values = rounded(fragment);
      // Once the last columns are rounded, the fragment's registers are free for that work.
      if (first + kWidth >= kColumns) ((pin(values), meanwhile()), ...);
      bulk_wait_read<0>();
      __syncwarp();
      store_shared(tile, 0, values, first);
      fence_async_proxy();
      __syncwarp();
      if (u32(first_row) < u32(rows.length) && elect_one()) {
        rows.store(tile, map, first_row, first, min(kColumns - first, kWidth));
        bulk_commit();
      }
      __syncwarp();
    }
  }
};
