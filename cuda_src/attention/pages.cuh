// Which page of a KV cache holds a key. A dense cache has one page for each sequence.
#pragma once

#include "attention/arrays.cuh"

// A key's place. The page number is the caller's, so nothing may be touched there unless it `exists`.
struct Slot {
  PageNumber page;
  int row;

  DEVICE bool exists(const Attention& call) const { return page >= 0 && page < call.pages; }
};

constexpr Slot kNowhere = {-1, 0};

// The key lies inside the capacity. Nothing here waits for the table's answer.
DEVICE Slot slot_of(const Attention& call, int sequence, int key) {
  if constexpr (!kIsPaged) return {sequence, key};
  const Option& table = call.block_table;
  const int entry = u32(key) / u32(call.page_size);
  return {element_at<PageNumber>(table, sequence * table.batch_strides[0] + entry * table.key_stride),
          key - entry * call.page_size};
}
