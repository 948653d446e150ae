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

// The heads of all sequences form groups whose streamed rows fit L2 together. Inside a group the tiles with the most
// causal work come first. The one smaller group comes before all others, and the last may be larger, so that the last
// tiles to run are short.
template <bool kKeyRows, int kRows>
DEVICE Tile locate(const Attention& call, int ticket) {
  const Schedule& schedule = call.schedule;
  const u32 tiles = schedule.tiles, left = schedule.tickets - 1 - ticket;
  const u32 extra = schedule.last_group - schedule.group;
  const u32 later = max(int(left - extra * tiles), 0) / (schedule.group * tiles);  // groups
  const u32 first = later ? later * schedule.group + extra : 0;
  const u32 size = min(later ? u32(schedule.group) : u32(schedule.last_group), schedule.units - first);
  const u32 place = left - first * tiles, unit = first + place % size;
  const int number = kKeyRows ? tiles - 1 - place / size : place / size;
  if constexpr (kPacked) return locate_packed<kKeyRows, kRows>(call, unit, number);

  // The sequences of one head run together if they share a bias.
  const u32 inner = kHasBias && schedule.by_head ? call.sequences : schedule.heads;
  const int index = kHasBias && schedule.by_head ? unit % inner : unit / inner;
  const int head = kHasBias && schedule.by_head ? unit / inner : unit % inner;
  const Side queries = {0, call.q_length, call.q_length}, keys = {0, call.kv_length, call.kv_length};
  return {read_sequence(call, index, queries, keys), head, schedule.first_row + number * kRows};
}

// Only packed batches have tickets that stand for no rows.
template <bool kKeyRows>
DEVICE bool has_rows(const Tile& tile) {
  return !kPacked || u32(tile.first_row) < u32(tile.sequence.row_side<kKeyRows>().rows);
}
