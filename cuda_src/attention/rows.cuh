// Where a sequence's rows lie, for kernels that compute their own addresses.
#pragma once

#include "attention/walk.cuh"
#include "tile/global_rows.cuh"

// Unless some channels are missing from `size`, their checks are compiled out.
DEVICE GlobalRows rows_in(const Tensor& tensor, int size, const Sequence& sequence, const Side& side, int head) {
  return {row_pointer(tensor, sequence.batch(), head, side.begin), int(tensor.row_stride * sizeof(Element)),
          side.length, kLacksChannels ? tensor.channels : size};
}

// The queries or the keys of one head: q and dout, or k and v.
struct HeadRows {
  GlobalRows scoring, weighing;
};

template <bool kKeys>
DEVICE HeadRows head_rows(const Attention& call, const Sequence& sequence, int head) {
  const Side& side = sequence.row_side<kKeys>();
  return {rows_in(kKeys ? call.k : call.q, kHeadSize, sequence, side, head),
          rows_in(kKeys ? call.v : call.dout, kValueSize, sequence, side, head)};
}

// The columns that a tile is multiplied with. The tile's head is a query head.
template <bool kKeyRows>
DEVICE HeadRows columns_for(const Attention& call, const Tile& tile) {
  return head_rows<!kKeyRows>(call, tile.sequence, kKeyRows ? tile.head : kv_head_of(call, tile.head));
}
