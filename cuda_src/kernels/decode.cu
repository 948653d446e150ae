// Attention of a few tokens over a KV cache, at the speed of memory: mma.sync for the products, cp.async for the loads.
//
// Blocks. Each works through the pieces that attention/pieces.cuh deals to it. On Hopper it starts while the kernel
// ahead is still ending, and asks L2 for the keys that it will probably need first.
//
// Warps. They divide each step's keys into slices. The warps of one slice load it together, and divide the unit's rows
// into strips of one KV head and wide values into bands of channels. Each has a softmax of its own, until the end of a
// piece.
//
// Shared memory. Q, and two stages for the keys and values of a step, or one if they are wide. At the end of a piece
// the warps' sums take their place.
//
// Barriers. The warps of a slice meet when its stage has landed, and then ask for the next before they multiply. That
// keeps one stage in flight; more would only lengthen the memory's queues. With a single stage they multiply first, and
// meet again before they ask. The whole block meets only where a piece starts and ends.
#include "attention/pieces.cuh"
#include "attention/rotary.cuh"
#include "attention/widening.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/grid.cuh"
#include "tile/quantized.cuh"

constexpr int kUnitRows = kUnitHeads * kTileRows, kStrips = kUnitRows / kStripRows;
constexpr int kWarps = kThreads / 32, kSliceWarps = kStrips * kBands;
constexpr int kSliceKeys = kTileKeys / kSlices, kValueColumns = kBands * kBandChannels;
constexpr int kLoadedKeys = kTileKeys / kWarps;                         // by one warp, in each step
constexpr int kEarlySteps = kCanStartEarly && kHasWholeChunks ? 3 : 0;  // prefetched while the kernel ahead ends
static_assert(kWarps == kSlices * kSliceWarps && kLoadedKeys <= 32 && kStages <= 2);
static_assert(kUnitHeads == 1 || kHasWholeChunks);  // and each head's row ends where the next one's starts

struct Stage {
  SwizzledTile<CacheElement, kSliceKeys, kHeadSize> k[kSlices][kUnitHeads];
  SwizzledTile<CacheElement, kSliceKeys, kValueColumns> v[kSlices][kUnitHeads];
};

struct SliceResult {
  Vector<float, 4> sums[kUnitRows][kValueColumns / 4 + 2];  // padded to spread the rows over the banks
  Softmax::Mass masses[kUnitRows];
};

struct Shared {
  SwizzledTile<Element, kTileRows, kHeadSize> q[kUnitHeads];
  union {
    Stage stages[kStages];
    SliceResult results[kSlices];
  };
  bool lacks_page[kStages][kWarps];  // among the keys that the warp loaded
  float query_scales[kUnitRows];

  DEVICE Element* query_at(u32 row, int column) { return q[row % kUnitHeads].at(row / kUnitHeads, column); }
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE void meet_slice(int warp) {
  if constexpr (kSliceWarps == 1) {
    __syncwarp();
  } else {
    named_barrier_wait(1 + warp / kSliceWarps, 32 * kSliceWarps);
  }
}

// Asks for one warp's keys of one step after another. A lane finds the row of one key, and does so a step ahead, since
// the page table's answer queues behind all copies that were asked for before.
class KeyLoader {
 public:
  DEVICE KeyLoader(const Attention& call, const Piece& piece, int warp)
      : call_(call),
        cached_(piece.cached()),
        warp_(warp),
        first_(piece.first_key + warp * kLoadedKeys),
        next_(own_slot()) {}

  DEVICE void ask_for_step(Shared& shared, int stage) {
    if (first_ - int(warp_) * kLoadedKeys < cached_.keys.stop) {
      const Slot slot = next_;
      const bool wanted = cached_.keys.holds(own_key()), exists = !kIsPaged || slot.exists(call_);
      const u32 present = __ballot_sync(kAllLanes, wanted && exists);
      if constexpr (kIsPaged) {
        const bool lacks_page = __any_sync(kAllLanes, wanted && !exists);
        if (lane_index() == 0) shared.lacks_page[stage][warp_] = lacks_page;
      }
      first_ += kTileKeys;
      next_ = own_slot();
      copy<kHeadSize>(shared.stages[stage].k[warp_ / kSliceWarps], call_.k, slot, present);
      copy<kValueSize>(shared.stages[stage].v[warp_ / kSliceWarps], call_.v, slot, present);
    }
    cp_async_commit();
  }

 private:
  DEVICE int own_key() const { return first_ + lane_index() % kLoadedKeys; }

  // `kRunKeys` keys from a multiple of that on lie in one page. Each stands for the others, even if it is not wanted.
  DEVICE Slot own_slot() const {
    const int run = own_key() & -kRunKeys;
    return !kIsPaged || cached_.keys.meets({run, run + kRunKeys}) ? slot_of(call_, cached_.sequence, own_key())
                                                                  : kNowhere;
  }

  // Eight lanes take a row of a slab. Their rows are 4 apart, and so alternate between two swizzles.
  template <int kSize, int kColumns>
  DEVICE void copy(SwizzledTile<CacheElement, kSliceKeys, kColumns> (&tiles)[kUnitHeads], const Tensor& cache,
                   Slot slot, u32 present) const {
    auto& tile = tiles[0];
    constexpr int kChunk = 16 / sizeof(CacheElement), kSlabColumns = 8 * kChunk;
    const int own_row = lane_index() / 8, own_column = lane_index() % 8 * kChunk;
    const int tile_row = warp_ % kSliceWarps * kLoadedKeys + own_row,
              channels = kLacksChannels ? cache.channels : kSize;
    CacheElement* destinations[2] = {opaque(tile.at(tile_row, own_column)), opaque(tile.at(tile_row + 4, own_column))};
    const u64 found = reinterpret_cast<u64>(cache_row<CacheElement>(cache, slot, cached_.head));
    const i64 channel_stride = kHasWholeChunks ? 1 : cache.channel_stride;
    const CacheElement* source;
    UNROLL
    for (int row = 0; row < kLoadedKeys; row += 4, source += 4 * cache.row_stride) {
      if (row % kRunKeys == 0) {
        source = reinterpret_cast<const CacheElement*>(__shfl_sync(kAllLanes, found, row + own_row)) +
                 own_column * channel_stride;
      }
      const bool is_present = present >> own_row & 1u << row;
      UNROLL
      for (int slab = 0; slab < kUnitHeads * tile.kSlabs; ++slab) {
        const int head = slab / tile.kSlabs, column = slab % tile.kSlabs * kSlabColumns;
        if (column + kSlabColumns > kColumns && column + own_column >= kColumns) continue;
        CacheElement* chunk = destinations[row / 4 % 2] + (slab * kSliceKeys + row / 8 * 8) * kSlabColumns;
        if constexpr (kHasWholeChunks) {
          cp_async_streaming(chunk, source + head * channels + column, is_present && column + own_column < channels);
        } else {
          NO_UNROLL
          for (int index = 0; index < kChunk; ++index) {
            const bool counts = is_present && column + own_column + index < channels;
            chunk[index] = counts ? source[(column + index) * channel_stride] : CacheElement{};
          }
        }
      }
    }
  }

  const Attention& call_;
  CachedKeys cached_;
  u32 warp_;
  int first_;
  Slot next_;
};

// Keeps the memory busy until the block can ask for a piece in earnest.
DEVICE void prefetch_start(const Attention& call, const Piece& piece) {
  NO_UNROLL
  for (int index = threadIdx.x; index < 2 * kEarlySteps * kTileKeys; index += kThreads) {
    const int key = index / (2 * kTileKeys) * kTileKeys + index % kTileKeys;
    const Tensor& cache = index / kTileKeys % 2 ? call.v : call.k;
    const Slot slot = piece.cached().slot(call, piece.first_key + key);
    const int bytes = kUnitHeads * cache.channels * sizeof(CacheElement);
    if (slot.exists(call)) prefetch_to_l2(cache_row<CacheElement>(cache, slot, piece.head), bytes);
  }
}

DEVICE void ask_for_queries(const Attention& call, Shared& shared, const Piece& piece) {
  constexpr int kChunk = 16 / sizeof(Element), kChunks = kHeadSize / kChunk;
  for (int index = threadIdx.x; index < kUnitRows * kChunks; index += kThreads) {
    const int row = index / kChunks, column = index % kChunks * kChunk, query = piece.query_of(call, row);
    const Sequence& sequence = piece.sequence;
    const Element* source =
        row_pointer(call.q, sequence.batch(), piece.head_of(call, row), sequence.queries.begin + query);
    cp_async(shared.query_at(row, column), source + column,
             query < sequence.queries.length && column < call.q.channels);
  }
}

DEVICE void rotate_queries(const Attention& call, Shared& shared, const Piece& piece) {
  const int rows = piece.sequence.index < 0 ? 0 : piece.rows(call);
  for (int index = threadIdx.x; index < rows * call.rotary_pairs; index += kThreads) {
    const int row = index / call.rotary_pairs, pair = index % call.rotary_pairs, query = piece.query_of(call, row);
    const Rotation rotation(call, piece.sequence, query, piece.sequence.offset + query);
    rotation.turn(*shared.query_at(row, rotation.channel_of(pair, 0)),
                  *shared.query_at(row, rotation.channel_of(pair, 1)), pair);
  }
}

template <class T>  // so that only the kernels for fp8 compile it
DEVICE void convert_queries(const Attention& call, Shared& shared, const Piece& piece) {
  auto pair_at = [&](u32 row, int channel) -> u32& { return *reinterpret_cast<u32*>(shared.query_at(row, channel)); };
  for (u32 row = threadIdx.x / 4; row < kUnitRows; row += kThreads / 4) {
    const float key_scale = scale_of(call.k_scale, piece.place().kv_head_of(row));
    u32 pairs[kHeadSize / 8];
    UNROLL
    for (int pair = 0; pair < kHeadSize / 8; ++pair) pairs[pair] = pair_at(row, column_of(2 * pair));
    const float scale = convert_query<T, kHeadSize / 8>(key_scale, [&](int pair) -> u32& { return pairs[pair]; });
    __syncwarp();
    UNROLL
    for (int pair = 0; pair < kHeadSize / 8; ++pair) pair_at(row, place_of_channel(column_of(2 * pair))) = pairs[pair];
    if (lane_index() % 4 == 0) shared.query_scales[row] = scale;
  }
}

// One warp's share of a piece.
template <bool kQuantized>
class Share {
 public:
  DEVICE Share(const Attention& call, Shared& shared, const Piece& piece, u32 warp)
      : shared_(shared),
        slice_(warp / kSliceWarps),
        head_(warp % kUnitHeads),
        first_row_(warp % kStrips / kUnitHeads * kStripRows),
        first_channel_(warp / kStrips % kBands * kBandChannels),
        rows_(piece.rows(call) / kUnitHeads - first_row_),
        strip_(call, piece.strip_from(call, first_row_ * kUnitHeads + head_)) {}

  DEVICE void attend(int stage, int first_key) {
    if (rows_ <= 0) return;
    Array<Fragment<kSliceKeys>, 1> scores = {};
    score(scores, rows_of<kLeft>(shared_.q[head_], first_row_), shared_.stages[stage].k[slice_][head_]);
    const bool partial =
        kIsPaged && __any_sync(kAllLanes, shared_.lacks_page[stage][slice_ * kSliceWarps + lane_index() % kSliceWarps]);
    const Step step = {first_key + slice_ * kSliceKeys, partial};
    strip_.weigh(scores[0], step);
    strip_.rescale(sums_[0]);
    add_values(scores, shared_.stages[stage].v[slice_][head_]);
  }

  DEVICE void hand_in() {
    SliceResult& result = shared_.results[slice_];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Softmax::Mass mass = strip_.mass(half);
      if (row_of(half) >= rows_) continue;
      const int row = unit_row(half);
      if (lane_index() % 4 == 0 && first_channel_ == 0) result.masses[row] = mass;
      float* sums = result.sums[row][0].values + first_channel_;
      UNROLL
      for (int slot = 0; slot < kBandChannels / 4; ++slot) {
        sums[kQuantized ? channel_of_slot(slot) : column_of(slot)] = sums_[0](half, slot);
      }
    }
  }

 private:
  DEVICE int unit_row(int half) const { return (first_row_ + row_of(half)) * kUnitHeads + head_; }

  template <class Queries, class Keys>
  DEVICE void score(Array<Fragment<kSliceKeys>, 1>& scores, const Queries& queries, Keys& keys) {
    if constexpr (kQuantized) {
      add_quantized_dot_products(scores[0], queries, keys);
      scores[0].scale_rows({shared_.query_scales[unit_row(0)], shared_.query_scales[unit_row(1)]});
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
  int slice_, head_, first_row_, first_channel_, rows_;  // the rows are those of the head's matrix
  ForwardStrip strip_;
  Array<Fragment<kBandChannels>, 1> sums_ = {};
};

DEVICE void add_up_slices(const DecodeParams& params, Shared& shared, const Piece& piece) {
  for (int index = threadIdx.x; index < piece.rows(params.call) * (kValueSize / 4); index += kThreads) {
    const int row = index / (kValueSize / 4), quarter = index % (kValueSize / 4);
    Partial partials[kSlices];
    UNROLL
    for (int slice = 0; slice < kSlices; ++slice)
      partials[slice] = {shared.results[slice].masses[row], shared.results[slice].sums[row][quarter]};
    piece.deliver(params, row, 4 * quarter, sum_of(partials));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode(const __grid_constant__ DecodeParams params) {
  const Attention& call = params.call;
  Shared& shared = shared_memory<Shared>();
  const u32 warp = warp_index();
  Piece next;
  if constexpr (kCanStartEarly) {
    if (Pieces(params).next(next)) prefetch_start(call, next);
    wait_for_previous_kernel();
    forget_earlier_reads();
  } else {
    wait_for_previous_kernel();
  }
  let_next_kernel_start();

  Pieces pieces(params);
  pieces.clear_record();
  for (bool more = pieces.next(next), is_cold = kEarlySteps == 0; more; is_cold = true) {
    const Piece piece = next;
    KeyLoader loader(call, piece, warp);
    ask_for_queries(call, shared, piece);
    // Unless an early start has brought its keys into L2, a piece waits for memory, and so asks for both stages at
    // once.
    const bool asks_both = kStages == 2 && is_cold;
    NO_UNROLL
    for (int stage = 0; stage <= asks_both; ++stage) loader.ask_for_step(shared, stage);
    if (!asks_both) cp_async_commit();  // an empty group, in the second stage's place
    announce(params, piece);
    Share<kIsQuantized> share(call, shared, piece, warp);

    cp_async_wait<1>();
    __syncthreads();
    if constexpr (kHasRotary) rotate_queries(call, shared, piece), __syncthreads();
    if constexpr (kIsQuantized) convert_queries<Element>(call, shared, piece), __syncthreads();

    NO_UNROLL
    for (int key = piece.first_key, stage = 0; key < piece.keys.stop; key += kTileKeys) {
      if (kStages == 2 && !(asks_both && key == piece.first_key)) loader.ask_for_step(shared, stage ^ 1);
      share.attend(stage, key);
      if constexpr (kStages == 1) meet_slice(warp), loader.ask_for_step(shared, 0);
      stage ^= kStages - 1;
      cp_async_wait<0>();
      meet_slice(warp);
    }

    more = pieces.next(next);
    __syncthreads();
    share.hand_in();
    __syncthreads();
    add_up_slices(params, shared, piece);
    __syncthreads();
  }
}
