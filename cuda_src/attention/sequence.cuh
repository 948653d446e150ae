// One sequence of the batch: where its rows lie, how many of them count, and how its queries align with its keys.
#pragma once

#include "attention/arrays.cuh"
#include "tile/fragment.cuh"

constexpr int kLargestOffset = 1 << 30;

// The queries or the keys of a sequence.
struct Side {
  int begin;   // the first row in the array; not 0 only when packed
  int rows;    // all of these are written,
  int length;  // but only these take part
};

struct Sequence {
  int index;  // the flat batch index, or the packed sequence's number; negative for rows that belong to none
  Side queries, keys;
  int offset;  // query i stands at position i + offset

  DEVICE int batch() const { return kPacked ? 0 : index; }

  // A tile's rows are queries and its columns keys, or with `kKeyRows` the reverse.
  template <bool kKeyRows>
  DEVICE const Side& row_side() const {
    return kKeyRows ? keys : queries;
  }
  template <bool kKeyRows>
  DEVICE const Side& column_side() const {
    return row_side<!kKeyRows>();
  }
};

// Sequence `index` on the given rows, with the per-sequence options applied.
DEVICE Sequence read_sequence(const Attention& call, int index, Side queries, Side keys) {
  auto read = [&](const Option& option, int low, int high, int otherwise) {
    return given(option) && index >= 0 ? clamped_at(option, offset_in(option, call, index), low, high) : otherwise;
  };
  queries.length = read(call.q_lens, 0, queries.rows, queries.length);
  keys.length = read(call.kv_lens, 0, keys.rows, keys.length);
  if constexpr (kIsCached) return {index, queries, keys, keys.length - queries.rows};
  return {index, queries, keys, read(call.q_offset, -kLargestOffset, kLargestOffset, keys.rows - queries.rows)};
}

// Rows of one head of one sequence: a block's tile, or the 16 rows of it that one fragment holds.
struct Tile {
  Sequence sequence;
  int head;
  int first_row;

  DEVICE Tile from_row(int row) const { return {sequence, head, first_row + row}; }
  DEVICE Tile with_head(int other) const { return {sequence, other, first_row}; }
};

// The same tile. The shuffles tell the compiler that the warp agrees on it, so that it stays in uniform registers.
DEVICE Tile uniform(Tile tile) {
  auto agree = [](auto&... values) { ((values = __shfl_sync(kAllLanes, values, 0)), ...); };
  Side &queries = tile.sequence.queries, &keys = tile.sequence.keys;
  agree(tile.head, tile.first_row, tile.sequence.index, tile.sequence.offset, queries.length, keys.length);
  if constexpr (kPacked) agree(queries.begin, queries.rows, keys.begin, keys.rows);
  return tile;
}

// The rows of one fragment, and the two that this lane holds. They are usually 16 rows of one head, but a kernel may
// put any rows and heads of a sequence together, unless there is dropout.
struct Strip {
  Sequence sequence;
  int heads[2], rows[2];
  bool is_one_run;  // of 16 rows, so that a lane's lie eight apart; known when compiling

  DEVICE Strip(const Sequence& sequence, int head0, int row0, int head1, int row1)
      : sequence(sequence), heads{head0, head1}, rows{row0, row1}, is_one_run(false) {}
  DEVICE Strip(const Tile& tile)
      : Strip(tile.sequence, tile.head, tile.first_row + row_of(0), tile.head, tile.first_row + row_of(1)) {
    is_one_run = true;
  }
};

// The key/value head that a query head reads.
DEVICE int kv_head_of(const Attention& call, int head) { return divided(head, call.by_heads_per_kv_head); }

// Writes a strip's fragment as the channels from `first_channel` on, in the rows that the sequence has.
template <bool kKeyRows, int kColumns>
DEVICE void store_strip(const Tensor& tensor, const Strip& strip, const Fragment<kColumns>& fragment,
                        int first_channel = 0) {
  const Side& side = strip.sequence.row_side<kKeyRows>();
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = strip.rows[half];
    Element* pointer = row_pointer(tensor, strip.sequence.batch(), strip.heads[half], side.begin + row) + first_channel;
    store_row(pointer, fragment, half, tensor.channels - first_channel, u32(row) < u32(side.rows));
  }
}
