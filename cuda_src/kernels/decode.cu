// Attention of a few tokens over a KV cache, at the speed of memory: mma.sync for the products, cp.async for the loads.
//
// Blocks. Each works through the pieces that attention/pieces.cuh deals to it. Several share an SM, so one streams
// while another starts or ends a piece.
//
// Warps. All load together. They divide the tile's rows into strips, each step's keys into slices, and wide values into
// bands of channels. Each has a softmax of its own, and they meet only at the end of a piece.
//
// Shared memory. Q, and a ring of stages with the keys and values of one step. At the end of a piece the warps' sums
// take the ring's place.
//
// Barriers. Two a step: one says that its stage has landed, and one that all have done with it. The stage is asked for
// again at once, so nearly all of the ring is always in flight.
#include "attention/pieces.cuh"
#include "attention/rotary.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/grid.cuh"

constexpr int kWarps = kThreads / 32, kStrips = kTileRows / kStripRows;
constexpr int kSliceKeys = kTileKeys / kSlices, kValueColumns = kBands * kBandChannels;
constexpr int kLoadedKeys = kTileKeys / kWarps;  // by one warp, in each step
static_assert(kWarps == kStrips * kSlices * kBands && kLoadedKeys <= 32);

struct Stage {
  SwizzledTile<CacheElement, kSliceKeys, kHeadSize> k[kSlices];
  SwizzledTile<CacheElement, kSliceKeys, kValueColumns> v[kSlices];
};

struct SliceResult {
  Vector<float, 4> sums[kTileRows][kValueColumns / 4 + 2];  // padded to spread the rows over the banks
  Softmax::Mass masses[kTileRows];
};

struct Shared {
  SwizzledTile<Element, kTileRows, kHeadSize> q;
  union {
    Stage stages[kStages];
    SliceResult results[kSlices];
  };
  bool lacks_page[kStages][kWarps];  // among the keys that the warp loaded
  float query_scales[kTileRows];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Asks for one step after another. A lane finds the row of one key, and does so a step ahead, since the page table's
// answer queues behind all copies that were asked for before.
class KeyLoader {
 public:
  DEVICE KeyLoader(const Attention& call, const Piece& piece)
      : call_(call), keys_{piece.sequence.index, piece.head, piece.keys}, first_(piece.keys.start), next_(own_slot()) {}

  DEVICE void ask_for_step(Shared& shared, int stage) {
    if (first_ < keys_.keys.stop) {
      const bool exists = next_.exists(call_);
      const Slot slot = exists ? next_ : Slot{0, 0};
      const u32 existing = __ballot_sync(kAllLanes, exists);
      const bool lacks_page = kIsPaged && __any_sync(kAllLanes, !exists && keys_.keys.holds(first_ + own_key()));
      if (kIsPaged && lane_index() == 0) shared.lacks_page[stage][threadIdx.x / 32] = lacks_page;
      first_ += kTileKeys;
      next_ = own_slot();
      copy(shared.stages[stage].k, call_.k, slot, existing);
      copy(shared.stages[stage].v, call_.v, slot, existing);
    }
    cp_async_commit();
  }

 private:
  static DEVICE int first_key() { return threadIdx.x / 32 * kLoadedKeys; }
  static DEVICE int own_key() { return first_key() + lane_index() % kLoadedKeys; }
  DEVICE Slot own_slot() const { return keys_.slot(call_, first_ + own_key()); }

  // A row goes to as many lanes as can take 16 bytes of it each.
  template <int kColumns>
  DEVICE void copy(SwizzledTile<CacheElement, kSliceKeys, kColumns> (&slices)[kSlices], const Tensor& cache, Slot slot,
                   u32 existing) const {
    constexpr int kChunk = 16 / sizeof(CacheElement),
                  kRowLanes = kColumns % (16 * kChunk) == 0 || kLoadedKeys < 4 ? 16 : 8;
    const u64 own_row = reinterpret_cast<u64>(cache_row<CacheElement>(cache, slot, keys_.head));
    UNROLL
    for (int first = 0; first < kLoadedKeys; first += 32 / kRowLanes) {
      const int lane = first + lane_index() / kRowLanes;
      const u32 key = first_key() + lane;
      const auto* row = reinterpret_cast<const CacheElement*>(__shfl_sync(kAllLanes, own_row, lane));
      UNROLL
      for (int first_column = 0; first_column < kColumns; first_column += kRowLanes * kChunk) {
        const int column = first_column + lane_index() % kRowLanes * kChunk;
        if (column >= kColumns) break;
        CacheElement* chunk = slices[key / kSliceKeys].at(key % kSliceKeys, column);
        const int channels = existing >> lane & 1 ? cache.channels : 0;
        if constexpr (kHasWholeChunks) {
          cp_async_streaming<kPrefetches, kEvictsFirst>(chunk, row + column, column < channels);
        } else {
          NO_UNROLL
          for (int index = 0; index < kChunk; ++index) {
            chunk[index] = column + index < channels ? row[(column + index) * cache.channel_stride] : CacheElement{};
          }
        }
      }
    }
  }

  const Attention& call_;
  CachedKeys keys_;
  int first_;
  Slot next_;
};

DEVICE void ask_for_queries(const Attention& call, Shared& shared, const Piece& piece) {
  constexpr int kChunk = 16 / sizeof(Element), kChunks = kHeadSize / kChunk;
  for (int index = threadIdx.x; index < kTileRows * kChunks; index += kThreads) {
    const int row = index / kChunks, column = index % kChunks * kChunk, query = piece.query_of(call, row);
    const Sequence& sequence = piece.sequence;
    const Element* source =
        row_pointer(call.q, sequence.batch(), piece.head_of(call, row), sequence.queries.begin + query);
    cp_async(shared.q.at(row, column), source + column, query < sequence.queries.length && column < call.q.channels);
  }
}

DEVICE void rotate_queries(const Attention& call, Shared& shared, const Piece& piece) {
  const int rows = piece.sequence.index < 0 ? 0 : piece.rows(call);
  for (int index = threadIdx.x; index < rows * call.rotary_pairs; index += kThreads) {
    const int row = index / call.rotary_pairs, pair = index % call.rotary_pairs, query = piece.query_of(call, row);
    const Rotation rotation(call, piece.sequence, query, piece.sequence.offset + query);
    rotation.turn(*shared.q.at(row, rotation.channel_of(pair, 0)), *shared.q.at(row, rotation.channel_of(pair, 1)),
                  pair);
  }
}

// An fp8 cache is multiplied in float16. A power of two brings each row of Q into that range, and `query_scales` undo
// it.
DEVICE void convert_queries(const Attention& call, Shared& shared, const Piece& piece) {
  constexpr int kLaneChannels = ceil_div(kHeadSize, 32);
  const float key_scale = scale_of(call.k_scale, piece.head);
  for (int row = warp_index(); row < kTileRows; row += kWarps) {
    if (row >= piece.rows(call)) {
      if (lane_index() == 0) shared.query_scales[row] = 0;
      continue;
    }
    float values[kLaneChannels], top = 0;
    UNROLL
    for (int index = 0; index < kLaneChannels; ++index) {
      values[index] = widen(*shared.q.at(row, min(32 * index + lane_index(), kHeadSize - 1)));
      top = larger(top, magnitude(values[index]));
    }
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) top = larger(top, __shfl_xor_sync(kAllLanes, top, distance));
    const int excess = clamp(int(__float_as_uint(top) >> 23) - 127 - 14, -112, 113);
    __syncwarp();
    UNROLL
    for (int index = 0; index < kLaneChannels; ++index) {
      const int channel = 32 * index + lane_index();
      const float16 value = narrow<float16>(values[index] * __uint_as_float((127 - excess) << 23));
      if (channel < kHeadSize) *reinterpret_cast<float16*>(shared.q.at(row, place_of_channel(channel))) = value;
    }
    if (lane_index() == 0) shared.query_scales[row] = key_scale * __uint_as_float((127 + excess) << 23);
  }
}

// One warp's share of a piece.
template <bool kQuantized>
class Share {
 public:
  DEVICE Share(const Attention& call, Shared& shared, const Piece& piece, int warp)
      : shared_(shared),
        slice_(warp % kSlices),
        first_row_(warp / kSlices % kStrips * kStripRows),
        first_channel_(warp / (kSlices * kStrips) * kBandChannels),
        rows_(piece.rows(call) - first_row_),
        strip_(call, piece.strip_from(call, first_row_)) {}

  DEVICE void hold_queries() {
    if constexpr (kHoldsQueries) held_.load(rows_of<kLeft>(shared_.q, first_row_));
  }

  DEVICE void attend(int stage, int first_key) {
    if (rows_ <= 0) return;
    Array<Fragment<kSliceKeys>, 1> scores = {};
    if constexpr (kHoldsQueries) {
      score(scores, held_, shared_.stages[stage].k[slice_]);
    } else {
      score(scores, rows_of<kLeft>(shared_.q, first_row_), shared_.stages[stage].k[slice_]);
    }
    const bool partial = kIsPaged && __any_sync(kAllLanes, shared_.lacks_page[stage][lane_index() % kWarps]);
    const Step step = {first_key + slice_ * kSliceKeys, partial};
    strip_.weigh(scores[0], step);
    strip_.rescale(sums_[0]);
    add_values(scores, shared_.stages[stage].v[slice_]);
  }

  DEVICE void hand_in() {
    SliceResult& result = shared_.results[slice_];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Softmax::Mass mass = strip_.mass(half);
      if (row_of(half) >= rows_) continue;
      const int row = first_row_ + row_of(half);
      if (lane_index() % 4 == 0 && first_channel_ == 0) result.masses[row] = mass;
      float* sums = result.sums[row][0].values + first_channel_;
      UNROLL
      for (int slot = 0; slot < kBandChannels / 4; ++slot) {
        sums[kQuantized ? channel_of_slot(slot) : column_of(slot)] = sums_[0](half, slot);
      }
    }
  }

 private:
  template <class Queries, class Keys>
  DEVICE void score(Array<Fragment<kSliceKeys>, 1>& scores, const Queries& queries, Keys& keys) {
    if constexpr (kQuantized) {
      add_quantized_dot_products(scores[0], queries, keys);
      scores[0].scale_rows(
          {shared_.query_scales[first_row_ + row_of(0)], shared_.query_scales[first_row_ + row_of(1)]});
    } else {
      add_product<kHeadSize>(scores, queries, rows_of<kRight>(keys));
    }
  }

  template <class Values>
  DEVICE void add_values(const Array<Fragment<kSliceKeys>, 1>& weights, Values& values) {
    if constexpr (kQuantized) {
      add_quantized_rows(sums_[0], weights[0], values, first_channel_);
    } else {
      add_product<kSliceKeys>(sums_, rows_of(weights), columns_of(values, first_channel_));
    }
  }

  Shared& shared_;
  int slice_, first_row_, first_channel_, rows_;
  ForwardStrip strip_;
  HeldFactor<1, kHeadSize> held_;
  Array<Fragment<kBandChannels>, 1> sums_ = {};
};

DEVICE void add_up_slices(const DecodeParams& params, Shared& shared, const Piece& piece) {
  for (int index = threadIdx.x; index < piece.rows(params.call) * (kValueSize / 4); index += kThreads) {
    const int row = index / (kValueSize / 4), quarter = index % (kValueSize / 4);
    Partial sum;
    UNROLL
    for (const SliceResult& result : shared.results) sum.absorb({result.masses[row], result.sums[row][quarter]});
    piece.deliver(params, row, 4 * quarter, sum);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode(const __grid_constant__ DecodeParams params) {
  const Attention& call = params.call;
  Shared& shared = shared_memory<Shared>();
  take_turn_in_stream();
  Pieces pieces(params);
  for (Piece piece; pieces.next(piece);) {
    KeyLoader loader(call, piece);
    ask_for_queries(call, shared, piece);
    NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) loader.ask_for_step(shared, stage);
    announce(params, piece);
    Share<kIsQuantized> share(call, shared, piece, kWarps > 1 ? warp_index() : 0);

    cp_async_wait<kStages - 1>();
    __syncthreads();
    if constexpr (kHasRotary) rotate_queries(call, shared, piece), __syncthreads();
    if constexpr (kIsQuantized) convert_queries(call, shared, piece), __syncthreads();
    share.hold_queries();

    NO_UNROLL
    for (int key = piece.keys.start, stage = 0; key < piece.keys.stop; key += kTileKeys) {
      share.attend(stage, key);
      __syncthreads();
      loader.ask_for_step(shared, stage);
      stage = stage == kStages - 1 ? 0 : stage + 1;
      cp_async_wait<kStages - 1>();
      __syncthreads();
    }

    share.hand_in();
    __syncthreads();
    add_up_slices(params, shared, piece);
    __syncthreads();
  }
}
