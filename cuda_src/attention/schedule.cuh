// Which tile a ticket stands for. Tickets are served in rising order, by persistent blocks or by the hardware.
#pragma once

#include "attention/sequence.cuh"

// Packed rows fall into segments: those before the first offset, one for each sequence, and those after the last.
DEVICE int segment_begin(const Attention& call, const Option& offsets, int total, int segment) {
  if (segment == 0) return 0;
  return segment > call.sequences + 1 ? total : clamped_at(offsets, (segment - 1) * offsets.query_stride, 0, total);
}

// Without packing, the segments are just the sequences.
DEVICE int segment_count(const Attention& call) { return call.sequences + 2 * kPacked; }

DEVICE Sequence sequence_in(const Attention& call, int segment) {
  const bool real = !kPacked || (segment > 0 && segment <= call.sequences);
  auto side = [&](const Option& offsets, int total, bool packed) {
    const int begin = packed ? segment_begin(call, offsets, total, segment) : 0;
    const int rows = packed ? max(segment_begin(call, offsets, total, segment + 1) - begin, 0) : total;
    return Side{begin, rows, real ? rows : 0};
  };
  return read_sequence(call, real ? segment - kPacked : -1, side(call.cu_seqlens_q, call.q_length, kPacked),
                       side(call.cu_seqlens_k, call.kv_length, kPacked && !kIsCached));
}

// Numbering a segment's tiles from here on wastes at most one number a segment, and needs no sum over all before it.
DEVICE int first_tile_of_segment(int begin, int segment, int tile_rows) { return begin / tile_rows + segment; }

// The whole warp searches together, 32 ways at a time.
template <bool kKeyRows, int kRows>
DEVICE Tile locate_packed(const Attention& call, int head, int number) {
  const Option& offsets = kKeyRows ? call.cu_seqlens_k : call.cu_seqlens_q;
  const int total = kKeyRows ? call.kv_length : call.q_length;
  // Over a cache, only the segments that kernels/list_long_segments.cu has listed are numbered.
  const int count = kIsCached ? call.long_segment_count : call.sequences + 2;
  auto segment_at = [&](int place) { return kIsCached ? element_at<int>(call.long_segments, place) : place; };
  int place = 0;
  for (int span = count; span > 1;) {
    span = ceil_div(span, 32);
    const int candidate = place + lane_index() * span;
    const bool reached =
        candidate < count &&
        first_tile_of_segment(segment_begin(call, offsets, total, segment_at(candidate)), candidate, kRows) <= number;
    place += (31 - __clz(__ballot_sync(kAllLanes, reached) | 1)) * span;
  }
  const Sequence sequence = sequence_in(call, segment_at(place));
  return {sequence, head, (number - first_tile_of_segment(sequence.row_side<kKeyRows>().begin, place, kRows)) * kRows};
}

// Over a cache, rows may have to wait for this. Elsewhere nothing does, and ptxas orders the forward pass's main loop
// better beside real divisions.
DEVICE u32 quotient(u32 value, u32 divisor, Divisor fast) { return kIsCached ? divided(value, fast) : value / divisor; }

// The heads of all sequences form groups, whose streamed rows stay in L2. Inside a group the tiles with the most causal
// work come first. The one smaller group comes before all others, and the last may be larger, so that the last tiles to
// run are short. A tile of several heads is known by the first.
template <bool kKeyRows, int kRows, int kHeads = 1>
DEVICE Tile locate(const Attention& call, int ticket) {
  const Schedule& schedule = call.schedule;
  const u32 tiles = schedule.tiles, left = schedule.tickets - 1 - ticket;
  const u32 extra = schedule.last_group - schedule.group;
  const u32 later =  // groups
      quotient(max(int(left - extra * tiles), 0), schedule.group * tiles, schedule.per_group);
  const u32 first = later ? later * schedule.group + extra : 0;
  const u32 whole = later ? schedule.group : schedule.last_group, size = min(whole, schedule.units - first);
  const Divisor per_rank = size < whole ? schedule.per_first_rank : later ? schedule.per_rank : schedule.per_last_rank;
  const u32 place = left - first * tiles, rank = quotient(place, size, per_rank), unit = first + place - rank * size;
  const int number = kKeyRows ? tiles - 1 - rank : rank;
  if constexpr (kPacked) return locate_packed<kKeyRows, kRows>(call, unit * kHeads, number);

  // The sequences of one head run together if they share a bias.
  static_assert(!kHasBias || !kIsCached);
  const bool by_head = kHasBias && schedule.by_head;
  const u32 count = by_head ? call.sequences : schedule.heads;
  const int outer = quotient(unit, count, schedule.per_sequence), inner = unit - outer * count;
  const int index = by_head ? inner : outer, head = by_head ? outer : inner;
  const Side queries = {0, call.q_length, call.q_length}, keys = {0, call.kv_length, call.kv_length};
  return {read_sequence(call, index, queries, keys), head * kHeads, schedule.first_row + number * kRows};
}

// Only packed batches have tickets that stand for no rows.
template <bool kKeyRows>
DEVICE bool has_rows(const Tile& tile) {
  return !kPacked || u32(tile.first_row) < u32(tile.sequence.row_side<kKeyRows>().rows);
}
