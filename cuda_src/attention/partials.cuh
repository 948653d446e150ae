// Results over some of a row's keys, and how they add up: between the warps of a block, and between blocks.
//
// The order of the additions follows from the lengths alone, so the result is the same on every run.
#pragma once

#include "attention/forward.cuh"
#include "attention/kv_cache.cuh"

// Four channels of a weighted sum that is not yet normalised.
struct Partial {
  Softmax::Mass mass = {-infinity(), 0};
  Vector<Real, 4> sums = {};
};

template <int kCount>
DEVICE Partial sum_of(const Partial (&partials)[kCount]) {
  Partial sum;
  UNROLL
  for (const Partial& partial : partials) sum.mass.exponent = larger(sum.mass.exponent, partial.mass.exponent);
  const Real base = sum.mass.exponent == -infinity() ? 0 : sum.mass.exponent;
  UNROLL
  for (const Partial& partial : partials) {
    const Real weight = fast_exp2(partial.mass.exponent - base);
    sum.mass.sum = multiply_add(partial.mass.sum, weight, sum.mass.sum);
    UNROLL
    for (int index = 0; index < 4; ++index)
      sum.sums[index] = multiply_add(partial.sums[index], weight, sum.sums[index]);
  }
  return sum;
}

// One row of a piece's result, in the workspace.
struct PartialRow {
  Vector<Real, 4> sums[kValueSize / 4];
  Softmax::Mass mass;

  DEVICE Partial read(int channel) const { return {mass, sums[channel / 4]}; }
  DEVICE void write(int channel, const Partial& partial) {
    sums[channel / 4] = partial.sums;
    if (channel == 0) mass = partial.mass;
  }
};

// The flags are read 16 at a time, so the last record also clears the padding after it.
DEVICE void mark_unused(const Splits& splits, int record) {
  const int last = record == splits.records - 1 ? record | 15 : record;
  NO_UNROLL
  for (int index = record; index <= last; ++index) static_cast<u8*>(splits.in_use)[index] = false;
}

DEVICE PartialRow& partial_row(const Splits& splits, int slot, int row) {
  return static_cast<PartialRow*>(splits.partials)[i64(slot) * splits.slot_rows + row];
}

// The matrix of a KV head goes through its query heads for each token in turn. A unit's rows come from the matrices of
// `kUnitHeads` neighbours by turns.
struct UnitRows {
  int batch, begin;  // where the sequence's queries lie
  int first_head, first_row;

  DEVICE int kv_head_of(int row) const { return first_head + u32(row) % kUnitHeads; }
  DEVICE int matrix_row_of(int row) const { return first_row + u32(row) / kUnitHeads; }
  DEVICE int query_of(const Attention& call, int row) const {
    return divided(matrix_row_of(row), call.by_heads_per_kv_head);
  }
  DEVICE int head_of(const Attention& call, int row) const {
    return (kv_head_of(row) - query_of(call, row)) * call.heads_per_kv_head + matrix_row_of(row);
  }

  // Writes four channels of the output, and lse along with the first.
  DEVICE void finish(const Attention& call, int row, int channel, const Partial& partial) const {
    const int query_head = head_of(call, row), query = begin + query_of(call, row);
    const Real normalizer = conclude_row(call, batch, query_head, query, partial.mass.total(), channel == 0);
    const Real scale = scale_of(call.v_scale, kv_head_of(row));
    Element* out = row_pointer(call.out, batch, query_head, query) + channel;
    UNROLL
    for (int index = 0; index < 4; index += 2) {
      auto value = [&](int at) { return narrow<Element>(partial.sums[at] * normalizer * scale); };
      if (channel + index < call.out.channels) {
        *reinterpret_cast<Vector<Element, 2>*>(out + index) = {{value(index), value(index + 1)}};
      }
    }
  }
};

// A unit with `count` pieces. The first left its result in `first_slot`, and the others from `later_slots` on.
struct alignas(16) CutUnit {
  UnitRows place;
  int rows, count, first_slot, later_slots;
};
