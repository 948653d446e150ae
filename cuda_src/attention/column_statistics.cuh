// The statistics of a step's queries in shared memory, for kernels whose rows are keys.
#pragma once

#include "attention/gradient.cuh"
#include "ptx/cp_async.cuh"

template <int kColumns>
struct ColumnStatistics {
  Vector<float, 2> pairs[2][kColumns / 2];  // the shifts, then the deltas

  // Copies one of the 2 * kColumns floats. Queries past the length get zeros, and the mask hides them.
  DEVICE void start_copy(const Attention& call, const Tile& tile, int first_column, u32 index) {
    const u32 column = index / 2, query = first_column + column;
    const float* source = reinterpret_cast<const float*>(statistics_of(call, tile) + query) + index % 2;
    cp_async<4>(&pairs[index % 2][column / 2][column % 2], source, query < tile.sequence.queries.length);
  }

  DEVICE float shift(int slot, int first_column = 0) const { return read(0, first_column, slot); }
  DEVICE float delta(int slot, int first_column = 0) const { return read(1, first_column, slot); }

 private:
  DEVICE float read(int which, int first_column, int slot) const {
    const Vector<float, 2> pair = pairs[which][first_column / 2 + slot / 2 * 4 + lane_index() % 4];
    return pair[slot % 2];
  }
};
