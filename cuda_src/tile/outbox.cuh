// A warp's way out for 16 rows of results: it leaves them in shared memory, and the copy engine takes them from there.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "tile/fragment.cuh"
#include "tile/tensor_rows.cuh"

// Writes 16 columns of a strip of a tile.
template <int kRows, int kColumns>
DEVICE void store_shared(SwizzledTile<Element, kRows, kColumns>& tile, int first_row, int first_column,
                         const u32 (&values)[4]) {
  store_matrices(tile.at(first_row + lane_index() % 16, first_column + lane_index() / 16 * 8), values);
}

// Wider results go `kWidth` columns at a time. The warp must call `bulk_wait_read` before it exits.
template <int kWidth>
struct Outbox {
  SwizzledTile<Element, kStripRows, kWidth> tile;

  // The map's boxes have 16 rows. `first_row` is a multiple of 16.
  template <int kColumns>
  DEVICE void send(const Fragment<kColumns>& fragment, const RowMap& map, const TensorRows& rows, int first_row) {
    UNROLL
    for (int first = 0; first < kColumns; first += kWidth) {
      bulk_wait_read<0>();
      __syncwarp();
      const RoundedFragment<kColumns> values = rounded(fragment);
      UNROLL
      for (int column = 0; column < kWidth && first + column < kColumns; column += 16) {
        store_shared(tile, 0, column, values.steps[(first + column) / 16]);
      }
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
