// A warp's way out for 16 rows of results: it leaves them in shared memory, and the copy engine takes them from there.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "tile/fragment.cuh"
#include "tile/tensor_rows.cuh"

// Writes `kColumns` columns of a fragment, from `first` on, into a strip of a tile.
template <int kColumns, int kRows, int kTileColumns, int kAllColumns>
DEVICE void store_shared(SwizzledTile<Element, kRows, kTileColumns>& tile, int first_row,
                         const RoundedFragment<kAllColumns>& fragment, int first = 0) {
  UNROLL
  for (int column = 0; column < kColumns && first + column < kAllColumns; column += 16) {
    store_matrices(tile.at(first_row + lane_index() % 16, column + lane_index() / 16 * 8),
                   fragment.steps[(first + column) / 16]);
  }
}

// Wider results go `kWidth` columns at a time. The warp must call `bulk_wait_read` before it exits.
template <int kWidth>
struct Outbox {
  SwizzledTile<Element, kStripRows, kWidth> tile;

  // The map's boxes have 16 rows. `first_row` is a multiple of 16.
  template <int kColumns>
  DEVICE void send(const Fragment<kColumns>& fragment, const RowMap& map, const TensorRows& rows, int first_row) {
    const RoundedFragment<kColumns> values = rounded(fragment);
    UNROLL
    for (int first = 0; first < kColumns; first += kWidth) {
      bulk_wait_read<0>();
      __syncwarp();
      store_shared<kWidth>(tile, 0, values, first);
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
