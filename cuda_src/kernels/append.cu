// Writes new keys and values into a KV cache. `call.q` holds the new keys, since they are rotated as queries are.
//
// A thread takes 16 bytes of a new row. There is no shared memory and no barrier.
#include "attention/kv_cache.cuh"
#include "attention/rotary.cuh"
#include "attention/tokens.cuh"
#include "ptx/grid.cuh"

constexpr int kKeyChunks = kHeadSize / kChunk, kChunks = kKeyChunks + kValueSize / kChunk;

template <class Stored>
DEVICE Stored stored_form(Real value, Real scale) {
  if constexpr (kSame<Stored, e4m3>) {
    return quantize(value / scale);
  } else {
    return narrow<Element>(value);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) append(const __grid_constant__ Attention call) {
  let_next_kernel_start();  // usually the decoding one, which prefetches meanwhile
  TokenChunk own;
  if (!own.locate(call, kChunks)) return;
  const auto& [sequence, row, head, chunk] = own;
  const bool is_key = chunk < kKeyChunks;
  const Tensor &source = is_key ? call.q : call.new_v, &cache = is_key ? call.k : call.v;
  const int first = (is_key ? chunk : chunk - kKeyChunks) * kChunk;
  if (first >= cache.channels) return;
  const int key = row + clamped_at(call.start, offset_in(call.start, call, sequence.index), 0, call.kv_length);
  const Slot slot = key < call.kv_length ? slot_of(call, sequence.index, key) : kNowhere;
  if (!slot.exists(call)) return;

  const Element* new_row = own.row_in(source);
  const auto elements = *reinterpret_cast<const Vector<Element, kChunk>*>(new_row + first);
  Real values[kChunk];
  UNROLL
  for (int at = 0; at < kChunk; ++at) values[at] = widen(elements[at]);
  if (kHasRotary && is_key) {
    const Rotation rotation(call, sequence, row, key);
    UNROLL
    for (int at = 0; at < kChunk; ++at) values[at] = rotation.at(new_row, first + at);
  }

  const Real scale = scale_of(is_key ? call.k_scale : call.v_scale, head);
  Vector<CacheElement, kChunk> stored;
  UNROLL
  for (int at = 0; at < kChunk; ++at) stored[at] = stored_form<CacheElement>(values[at], scale);
  CacheElement* destination = cache_row<CacheElement>(cache, slot, head);
  if constexpr (kHasWholeChunks) {
    *reinterpret_cast<decltype(stored)*>(destination + first) = stored;
  } else {
    UNROLL
    for (int at = 0; at < kChunk; ++at) {
      if (first + at < cache.channels) destination[(first + at) * cache.channel_stride] = stored[at];
    }
  }
}
