// How decoding is dealt out to blocks.
//
// The query heads that share a KV head are rows of one matrix, token by token. A unit is one tile of those rows, in
// each of `kUnitHeads` neighbouring KV heads, with all the keys that it sees. A piece is a run of a unit's steps along
// the keys. attention/partials.cuh has what becomes of a unit that is cut into several.
#pragma once

#include "attention/partials.cuh"
#include "attention/schedule.cuh"
#include "attention/visibility.cuh"

struct Piece {
  Sequence sequence;
  int head, first_row;  // its first KV head, and a row of that one's matrix
  Interval keys;
  int first_key;  // of its first step, which may start with keys that are not wanted
  bool is_first;
  int slot;                        // for its partial result
  int count, record, later_slots;  // of a first piece: see `CutUnit`

  DEVICE bool is_whole() const { return is_first && count == 1; }
  DEVICE CachedKeys cached() const { return {sequence.index, head, keys}; }
  DEVICE UnitRows place() const { return {sequence.batch(), sequence.queries.begin, head, first_row}; }
  DEVICE int rows(const Attention& call) const {
    return min(sequence.queries.rows * call.heads_per_kv_head - first_row, kTileRows) * kUnitHeads;
  }
  DEVICE int query_of(const Attention& call, int row) const { return place().query_of(call, row); }
  DEVICE int head_of(const Attention& call, int row) const { return place().head_of(call, row); }

  // The rows of one KV head.
  DEVICE Strip strip_from(const Attention& call, int row) const {
    const int upper = row + kUnitHeads * row_of(0), lower = row + kUnitHeads * row_of(1);
    return {sequence, head_of(call, upper), query_of(call, upper), head_of(call, lower), query_of(call, lower)};
  }

  // Four channels of the piece's result go to the output, or wait in the workspace for the other pieces.
  DEVICE void deliver(const DecodeParams& params, int row, int channel, const Partial& partial) const {
    if (is_whole()) {
      place().finish(params.call, row, channel, partial);
    } else {
      partial_row(params.splits, slot, row).write(channel, partial);
    }
  }
};

// An interval that holds all keys that some of these queries see.
DEVICE Interval keys_seen(const Attention& call, const Sequence& sequence, Interval queries) {
  if (sequence.queries.length == 0) return {0, 0};
  Interval keys = {columns_in_window<false>(call, sequence, queries.start).start,
                   columns_in_window<false>(call, sequence, queries.stop - 1).stop};
  if (kHasRange && queries.stop - queries.start <= kTileRows) {
    const Interval* ranges = key_ranges(call, sequence.batch()) + sequence.queries.begin;
    Interval hull = {call.kv_length, 0};
    NO_UNROLL
    for (int query = queries.start; query < queries.stop; ++query) {
      hull = {min(hull.start, ranges[query].start), max(hull.stop, ranges[query].stop)};
    }
    keys = keys.within(hull);
  }
  return keys;
}

// What one sequence asks of each KV head. A unit with no keys still takes a step, to write its zeros.
struct Demand {
  Sequence sequence;
  int tiles, steps, first_key;

  DEVICE Demand(const Attention& call, int segment) : sequence(sequence_in(call, segment)) {
    const int queries = sequence.queries.rows;
    const Interval keys = keys_seen(call, sequence, {0, queries});
    tiles = queries > call.most_decoded ? 0 : ceil_div<u32>(queries * call.heads_per_kv_head, kTileRows);
    first_key = keys.start & -min(kTileKeys, 32);  // so that a warp's keys straddle few pages
    steps = ceil_div<u32>(max(keys.stop - first_key, 1), kTileKeys);
  }

  // A run is `kUnitHeads` KV heads.
  DEVICE Piece piece(const Attention& call, int run, int tile, Interval own_steps) const {
    Piece piece = {sequence, run * kUnitHeads, tile * kTileRows};
    const Interval queries = {piece.query_of(call, 0), piece.query_of(call, piece.rows(call) - 1) + 1};
    piece.keys = keys_seen(call, sequence, queries)
                     .within({first_key + own_steps.start * kTileKeys, first_key + own_steps.stop * kTileKeys});
    piece.first_key = piece.keys.start - u32(piece.keys.start - first_key) % kTileKeys;
    return piece;
  }
};

// The steps of all units lie in one line, and each team of blocks takes an equal stretch of it. The members of a team
// read neighbouring heads of the same keys, which are neighbours in memory. Every warp works this out for itself.
//
// An early start reads lengths that may be changing. The pieces then mean nothing, but stay inside the arrays.
class EvenShares {
 public:
  DEVICE explicit EvenShares(const DecodeParams& params) : call_(params.call), splits_(params.splits) {
    int span = ceil_div(segment_count(call_), 32);
    i64 own = length_of(lane_index() * span, span, segment_count(call_)), until = running_sum(own);
    const i64 total = __shfl_sync(kAllLanes, until, 31);
    share_ = max(ceil_div<i64>(total - kStartingSteps, splits_.teams), i64(splits_.least_steps));
    position_ = kStartingSteps + team() * share_;  // every block has one start to make
    stop_ = min(position_ + share_, total);

    // Narrows down, 32 ways at a time, to the segment in which the stretch starts.
    while (position_ < stop_) {
      const int lane = __ffs(__ballot_sync(kAllLanes, begin_ + until > position_) | 1u << 31) - 1;
      begin_ += __shfl_sync(kAllLanes, until - own, lane);
      segment_ += lane * span;
      if (span == 1) break;
      const int end = min(segment_ + span, segment_count(call_));
      span = ceil_div(span, 32);
      own = length_of(segment_ + lane_index() * span, span, end);
      until = running_sum(own);
    }
  }

  DEVICE void clear_record() const {
    if (threadIdx.x == 0) mark_unused(splits_, worker());
  }

  DEVICE bool next(Piece& piece) {
    while (position_ < stop_ && segment_ < segment_count(call_)) {
      const Demand demand(call_, segment_);
      if (const i64 end = begin_ + length_of(demand); position_ >= end || demand.tiles == 0) {
        begin_ = end;
        position_ = max(position_, end);
        ++segment_;
        continue;
      }
      const int unit = (position_ - begin_) / (kStartingSteps + demand.steps);
      const i64 last = begin_ + i64(unit + 1) * (kStartingSteps + demand.steps), first = last - demand.steps;
      const Interval steps = {int(max(position_, first) - first), int(min(stop_, last) - first)};
      position_ = last;
      if (steps.start >= steps.stop) continue;

      const int run = unit / demand.tiles * splits_.members + blockIdx.x % splits_.members;
      piece = demand.piece(call_, run, unit % demand.tiles, steps);
      piece.is_first = steps.start == 0;
      piece.count = 1 + ceil_div<u32>(demand.steps - steps.stop, min(share_, i64(kLargestOffset)));
      piece.record = worker();
      piece.slot = piece.is_first ? worker() : splits_.records + worker();
      piece.later_slots = splits_.records + worker() + 1;
      return true;
    }
    return false;
  }

 private:
  DEVICE int team() const { return blockIdx.x / splits_.members; }
  DEVICE int worker() const { return blockIdx.x % splits_.members * splits_.teams + team(); }

  DEVICE i64 length_of(const Demand& demand) const {
    return max(i64(demand.tiles) * splits_.head_groups * (kStartingSteps + demand.steps), i64(kPacked));
  }

  DEVICE i64 length_of(int first, int count, int end) const {
    i64 sum = 0;
    NO_UNROLL
    for (int segment = first; segment < min(first + count, end); ++segment) sum += length_of(Demand(call_, segment));
    return sum;
  }

  static constexpr int kStartingSteps = 2;  // starting and ending a unit take about as long as these

  const Attention& call_;
  const Splits& splits_;
  i64 share_, position_, stop_;
  i64 begin_ = 0;  // of the segment, on the line
  int segment_ = 0;
};

// Cuts that depend on nothing but the sequence. Each run of heads of each has `splits.teams` blocks, which take turns.
class FixedCuts {
 public:
  DEVICE explicit FixedCuts(const DecodeParams& params)
      : call_(params.call), splits_(params.splits), turn_(blockIdx.x / matrices()) {}

  DEVICE void clear_record() const {
    if (threadIdx.x == 0 && turn_ < splits_.cut_tiles) mark_unused(splits_, record(turn_));
  }

  DEVICE bool next(Piece& piece) {
    const Demand demand(call_, matrix() / splits_.head_groups);
    const bool is_cut = demand.sequence.queries.rows <= splits_.most_cut;
    const int steps = max(ceil_div(demand.steps, is_cut ? splits_.most_pieces : 1), splits_.least_steps);
    const int count = ceil_div(demand.steps, steps);
    if (turn_ >= demand.tiles * count) return false;
    const int tile = turn_ % demand.tiles, number = turn_ / demand.tiles;
    turn_ += splits_.teams;

    piece = demand.piece(call_, matrix() % splits_.head_groups, tile,
                         {number * steps, min((number + 1) * steps, demand.steps)});
    piece.is_first = number == 0;
    piece.count = count;
    piece.record = record(is_cut ? tile : 0);
    piece.slot = piece.record * splits_.most_pieces + number;
    piece.later_slots = piece.slot + 1;
    return true;
  }

 private:
  DEVICE int matrices() const { return segment_count(call_) * splits_.head_groups; }
  DEVICE int matrix() const { return blockIdx.x % matrices(); }
  DEVICE int record(int tile) const { return matrix() * splits_.cut_tiles + tile; }

  const Attention& call_;
  const Splits& splits_;
  int turn_;
};

using Pieces = Either<kHasFixedCuts, FixedCuts, EvenShares>;

// Tells the combining kernel of a unit that was cut. The whole block calls it, for every piece.
DEVICE void announce(const DecodeParams& params, const Piece& piece) {
  if (threadIdx.x != 0 || !piece.is_first || piece.count == 1) return;
  static_cast<u8*>(params.splits.in_use)[piece.record] = true;
  static_cast<CutUnit*>(params.splits.units)[piece.record] = {piece.place(), piece.rows(params.call), piece.count,
                                                              piece.slot, piece.later_slots};
}
