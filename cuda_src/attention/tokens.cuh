// For kernels with one thread for every 16 bytes of every head of every new token.
#pragma once

#include "attention/schedule.cuh"

constexpr int kChunk = 16 / sizeof(Element);

struct TokenChunk {
  Sequence sequence;
  int row, head, chunk;  // the row counts from the sequence's first

  // Finds this thread's, and says whether it belongs to a sequence.
  DEVICE bool locate(const Attention& call, int head_chunks) {
    const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x, token = index / head_chunks / call.q_heads;
    if (token >= u64(kPacked ? 1 : call.sequences) * call.q_length) return false;
    sequence = sequence_in(call, kPacked ? segment_of_row(call, token) : int(token / call.q_length));
    row = int(token % call.q_length) - sequence.queries.begin;
    head = index / head_chunks % call.q_heads;
    chunk = index % head_chunks;
    return u32(row) < u32(sequence.queries.length);
  }

  DEVICE Element* row_in(const Tensor& tensor) const {
    return row_pointer(tensor, sequence.batch(), head, sequence.queries.begin + row);
  }

 private:
  // The last segment that begins at or before a packed row.
  static DEVICE int segment_of_row(const Attention& call, int row) {
    int segment = 0;
    for (int stride = 1 << (31 - __clz(call.sequences + 1)); stride > 0; stride /= 2) {
      if (segment_begin(call, call.cu_seqlens_q, call.q_length, segment + stride) <= row) segment += stride;
    }
    return segment;
  }
};
