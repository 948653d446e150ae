// Loads rows of one head through a tensor map, with zeros from any row on.
//
// The copy engine fills with zeros only outside the array, but a sequence may end anywhere inside it, and what follows
// may be NaN. So the map has two row axes of the same stride, whose coordinates add up. The first is just one tile
// long: starting `kRows - valid` into it leaves exactly `valid` rows inside. The second makes up the difference, from
// a base address `kRows` rows before the array.
#pragma once

#include "ptx/tma.cuh"
#include "tile/swizzled.cuh"

struct TensorRows {
  int batch, head;
  int begin, length;  // the sequence's rows

  // The tile starts at the sequence's row `first`, which may be negative. Its bytes arrive at `barrier`.
  template <class T, int kRows, int kColumns>
  DEVICE void load(SwizzledTile<T, kRows, kColumns>& tile, const TensorMap& map, int first, Barrier& barrier) const {
    const Coordinates at = coordinates<kRows>(first);
    UNROLL
    for (int slab = 0; slab < tile.kSlabs; ++slab) {
      tma_load(tile.slabs[slab], map, barrier, slab * tile.kSlabColumns, at.inner, at.outer, head, batch);
    }
  }

  template <class T, int kRows, int kColumns>
  DEVICE void prefetch(const SwizzledTile<T, kRows, kColumns>& tile, const TensorMap& map, int first) const {
    const Coordinates at = coordinates<kRows>(first);
    UNROLL
    for (int slab = 0; slab < tile.kSlabs; ++slab) {
      tma_prefetch(map, slab * tile.kSlabColumns, at.inner, at.outer, head, batch);
    }
  }

 private:
  struct Coordinates {
    int inner, outer;
  };

  // A tile that starts before the sequence hangs over the front of the first axis instead; it must end inside.
  template <int kRows>
  DEVICE Coordinates coordinates(int first) const {
    const int inner = first < 0 ? first : kRows - clamp(length - first, 0, kRows);
    return {inner, begin + first + kRows - inner};
  }
};
