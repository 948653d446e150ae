// Decoding for what kernels/decode.cu cannot take: float64, and whatever else has no tensor cores or does not fit.
//
// Warps. A block has one strip of rows, and each of its warps sums one band of channels, from scores that it computes
// for itself. Every element comes straight from global memory: there is no shared memory and no barrier.
#include "attention/pieces.cuh"
#include "attention/rotary.cuh"
#include "ptx/grid.cuh"
#include "tile/direct.cuh"

// Elements that `element(index)` gives one by one, as one value.
template <class Values, class Source>
DEVICE Values gather(Source element) {
  union {
    Element elements[sizeof(Values) / sizeof(Element)];
    Values values;
  } both;
  UNROLL
  for (int index = 0; index < int(sizeof(Values) / sizeof(Element)); ++index) both.elements[index] = element(index);
  return both.values;
}

// These two stand in for `GlobalRows`.
struct QueryRows {
  const Attention& call;
  const Piece& piece;
  int channels;

  template <class Values>
  DEVICE Values read(int row, int channel) const {
    const Sequence& sequence = piece.sequence;
    const int query = piece.query_of(call, row);
    if (query >= sequence.queries.length || channel >= channels) return {};
    const Element* source =
        row_pointer(call.q, sequence.batch(), piece.head_of(call, row), sequence.queries.begin + query);
    if constexpr (!kHasRotary) return *reinterpret_cast<const Values*>(source + channel);
    const Rotation rotation(call, sequence, query, sequence.offset + query);
    return gather<Values>([&](int index) { return narrow<Element>(rotation.at(source, channel + index)); });
  }
};

struct CacheRows {
  const Attention& call;
  const Tensor& cache;
  CachedKeys keys;
  int first_channel, length;

  template <class Values>
  DEVICE Values read(int key, int column) const {
    const Slot slot = keys.slot(call, key);
    if (!slot.exists(call)) return {};
    const CacheElement* source = cache_row<CacheElement>(cache, slot, keys.head);
    return gather<Values>([&](int index) {
      const int channel = first_channel + column + index;
      return narrow<Element>(channel < cache.channels ? widen(source[channel * cache.channel_stride]) : 0);
    });
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) decode_simple(const __grid_constant__ DecodeParams params) {
  const Attention& call = params.call;
  const int first_channel = warp_index() * kBandChannels;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Pieces pieces(params);
  pieces.clear_record();
  for (Piece piece; pieces.next(piece);) {
    announce(params, piece);
    const CachedKeys cached = piece.cached();
    const CacheRows keys = {call, call.k, cached, 0, piece.keys.stop};
    const CacheRows values = {call, call.v, cached, first_channel, piece.keys.stop};
    const Real key_scale = scale_of(call.k_scale, piece.head);
    ForwardStrip strip(call, piece.strip_from(call, 0));
    Fragment<kBandChannels> sums = {};

    NO_UNROLL
    for (int key = piece.first_key; key < piece.keys.stop; key += kTileKeys) {
      auto scores = dot_products<kTileKeys>(QueryRows{call, piece, call.q.channels}, 0, keys, key);
      scores.scale_rows({key_scale, key_scale});
      strip.weigh(scores, Step{key, true});
      strip.rescale(sums);
      add_weighted_rows(sums, scores, values, key);
    }

    // A lane and its neighbour hold four adjacent channels of both rows, and each takes one of the rows.
    const int half = lane_index() % 2, row = row_of(half);
    const Softmax::Mass upper = strip.mass(0), lower = strip.mass(1);
    NO_UNROLL
    for (int channel = first_channel + column_of(0) / 4 * 4; channel < first_channel + kBandChannels; channel += 8) {
      Partial partial = {half ? lower : upper};
      UNROLL
      for (int index = 0; index < 2; ++index) {
        const Real in_upper = sums(0, index), in_lower = sums(1, index);
        const Real received = __shfl_xor_sync(kAllLanes, half ? in_upper : in_lower, 1);
        partial.sums[index] = half ? received : in_upper;
        partial.sums[2 + index] = half ? in_lower : received;
      }
      if (row < piece.rows(call) && channel < kValueSize) piece.deliver(params, row, channel, partial);
      // Registers cannot be indexed, so the next channels move to the front.
      UNROLL
      for (int index = 4; index < kBandChannels / 2; ++index) sums.values[index - 4] = sums.values[index];
    }
  }
}
