// Moves rows of one head through a tensor map. From any row on, loads give zeros and stores are dropped.
//
// The copy engine fills with zeros only outside the map's extents, but a sequence may end anywhere inside the array,
// and what follows may be NaN. So the map has two row axes of the same stride, whose coordinates add up. The inner one
// is just one tile long: starting `kRows - valid` into it leaves exactly `valid` rows inside. The outer one makes up
// the difference. That may be negative, which a coordinate cannot be, and the map's base must stay a valid address: so
// it gets `kWrap` added, and `kWrap` steps along a third axis round the excess up to 2^64. Batch and head share the
// last.
#pragma once

#include "generated/variant.cuh"
#include "ptx/tma.cuh"
#include "tile/swizzled.cuh"

struct TensorRows {
  int batch, head;
  int begin, length;  // the sequence's rows

  // The tile starts at the sequence's row `first`, which may be negative. Its bytes arrive at `barrier`.
  template <class T, int kRows, int kColumns>
  DEVICE void load(SwizzledTile<T, kRows, kColumns>& tile, const RowMap& map, int first, Barrier& barrier) const {
    load_box<kRows>(tile, 0, map, first, barrier);
  }

  // The same for a map whose boxes fill only some rows of the tile, from `tile_row` on.
  template <int kBoxRows, class T, int kRows, int kColumns>
  DEVICE void load_box(SwizzledTile<T, kRows, kColumns>& tile, int tile_row, const RowMap& map, int first,
                       Barrier& barrier) const {
    const Coordinates at = coordinates<kBoxRows>(map, first);
    UNROLL
    for (int slab = 0; slab < tile.kSlabs; ++slab) {
      tma_load(tile.slabs[slab][tile_row], map.map, barrier, slab * kSlabElements, at.inner, at.outer, kWrap, at.plane);
    }
  }

  // Writes the tile's first `columns`, rounded up to slabs, as the channels from `first_channel` on.
  template <class T, int kRows, int kColumns>
  DEVICE void store(const SwizzledTile<T, kRows, kColumns>& tile, const RowMap& map, int first, int first_channel,
                    int columns) const {
    const Coordinates at = coordinates<kRows>(map, first);
    UNROLL
    for (int slab = 0; slab * tile.kSlabColumns < columns; ++slab) {
      tma_store(tile.slabs[slab], map.map, first_channel + slab * tile.kSlabColumns, at.inner, at.outer, kWrap,
                at.plane);
    }
  }

  // Asks L2 for one of the `kBoxes` that fill the tile.
  template <int kBoxes = 1, class T, int kRows, int kColumns>
  DEVICE void prefetch(const SwizzledTile<T, kRows, kColumns>& tile, const RowMap& map, int first) const {
    const Coordinates at = coordinates<kRows / kBoxes>(map, first);
    UNROLL
    for (int slab = 0; slab < tile.kSlabs; ++slab) {
      tma_prefetch(map.map, slab * kSlabElements, at.inner, at.outer, kWrap, at.plane);
    }
  }

 private:
  static constexpr int kWrap = 1 << 30;
  static constexpr int kSlabElements = 64;  // A map's have 16 bits, whatever the tile's have.

  struct Coordinates {
    int inner, outer, plane;
  };

  // A tile that starts before the sequence hangs over the front of the inner axis instead; it must end inside.
  template <int kRows>
  DEVICE Coordinates coordinates(const RowMap& map, int first) const {
    const int inner = first < 0 ? first : kRows - clamp(length - first, 0, kRows);
    return {inner, kWrap + begin + first - inner, batch * map.batch_step + head * map.head_step};
  }
};
