// Finds the `RowStatistics` of a strip of queries from out, dout, lse and dlse.
#pragma once

#include "attention/gradient.cuh"

// Far from 0, the rounding of lse alone could overflow the exponent. A margin above it keeps the weights finite.
DEVICE Real shift_for(Real lse) {
  const Real shift = lse * kLog2OfE, rounding = kSame<Real, float> ? 0x1p-20 : 0x1p-49;
  return shift + larger(magnitude(shift) * rounding - 1, Real(0));
}

// This lane's part of dout . out.
DEVICE Real partial_delta(const Attention& call, const Tile& strip, int row) {
  constexpr int kChunk = 16 / sizeof(Element);
  using Chunk = Vector<Element, kChunk>;
  const auto* out = reinterpret_cast<const Chunk*>(row_pointer(call.out, strip.sequence.batch(), strip.head, row));
  const auto* dout = reinterpret_cast<const Chunk*>(row_pointer(call.dout, strip.sequence.batch(), strip.head, row));
  Real sum = 0;
  _Pragma("unroll 4") for (int first = 0; first < kValueSize / kChunk; first += 4) {
    // A lane past the end reads the first chunk again, because a branch would keep the loads apart.
    const int chunk = first + lane_index() % 4;
    const bool inside = chunk * kChunk < call.out.channels;
    const Chunk a = out[inside ? chunk : 0], b = dout[inside ? chunk : 0];
    Real part = 0;
    UNROLL
    for (int index = 0; index < kChunk; ++index) part += widen(a[index]) * widen(b[index]);
    sum += inside ? part : 0;
  }
  return sum;
}

DEVICE Real& row_value(const Attention& call, const Option& option, const Tile& tile, int row) {
  return element_at<Real>(option, offset_in(option, call, tile.sequence.batch(), tile.head, row));
}

// Gives this lane's two rows, and leaves them for the kernels that follow. The strip may lie outside the sequence.
DEVICE void find_statistics(const Attention& call, const Tile& strip, RowStatistics (&statistics)[2]) {
  const Side& queries = strip.sequence.queries;
  statistics[0] = statistics[1] = {infinity(), 0};
  if (u32(strip.first_row) < u32(queries.length)) {
    // Both rows' loads come before anything that waits for them.
    Real lse[2], dlse[2], products[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = queries.begin + min(strip.first_row + row_of(half), queries.length - 1);
      lse[half] = row_value(call, call.lse, strip, row);
      dlse[half] = given(call.dlse) ? row_value(call, call.dlse, strip, row) : 0;
      products[half] = partial_delta(call, strip, row);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Real delta = quad_sum(products[half]) - dlse[half];
      if (strip.first_row + row_of(half) < queries.length && lse[half] != -infinity())
        statistics[half] = {shift_for(lse[half]), delta};
    }
  }
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = strip.first_row + row_of(half);
    if (lane_index() % 4 == 0 && u32(query) < u32(queries.rows)) statistics_of(call, strip)[query] = statistics[half];
  }
  __syncwarp();
}
