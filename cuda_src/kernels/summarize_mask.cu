// Finds whether each block of `mask` shows some keys, and whether it hides some. A warp takes a block.
#include "attention/coverage.cuh"
#include "tile/strided.cuh"

DEVICE u32 coverage_of_bytes(const Vector<u32, 4>& words) {
  u32 set = 0, zero = 0;
  UNROLL
  for (int index = 0; index < 4; ++index) {
    set |= words[index];
    zero |= (words[index] - 0x01010101) & ~words[index] & 0x80808080;
  }
  return (set ? kSomeVisible : 0) | (zero ? kSomeHidden : 0);
}

extern "C" __global__ void __launch_bounds__(kThreads) summarize_mask(const __grid_constant__ MaskSummary params) {
  const i64 block = i64(blockIdx.x) * (kThreads / 32) + warp_index();
  if (block >= params.blocks) return;
  const int across = ceil_div(params.keys, kSummaryBlock), down = ceil_div(params.queries, kSummaryBlock);
  const int first_key = block % across * kSummaryBlock, first_query = block / across % down * kSummaryBlock;
  const int keys = min(params.keys - first_key, kSummaryBlock),
            queries = min(params.queries - first_query, kSummaryBlock);
  const MaskElement* corner = static_cast<const MaskElement*>(params.mask) +
                              offset_in(params.planes, block / across / down) + first_query * params.query_stride +
                              first_key * params.key_stride;

  u32 found = 0;
  const bool in_chunks = sizeof(MaskElement) == 1 && params.key_stride == 1 && keys == kSummaryBlock &&
                         (reinterpret_cast<u64>(corner) | params.query_stride) % 16 == 0;
  if (in_chunks) {
    UNROLL
    for (int first = 0; first < kSummaryBlock; first += 8) {
      const MaskElement* row = corner + min(first + lane_index() / 4, queries - 1) * params.query_stride;
      found |= coverage_of_bytes(reinterpret_cast<const Vector<u32, 4>*>(row)[lane_index() % 4]);
    }
  } else {
    for (int key = lane_index(); key < keys; key += 32) {
      _Pragma("unroll 8") for (int query = 0; query < queries; ++query) {
        found |= corner[query * params.query_stride + key * params.key_stride] ? kSomeVisible : kSomeHidden;
      }
    }
  }
  const bool visible = __any_sync(kAllLanes, found & kSomeVisible), hidden = __any_sync(kAllLanes, found & kSomeHidden);
  if (lane_index() == 0) static_cast<u8*>(params.summary)[block] = visible * kSomeVisible | hidden * kSomeHidden;
}
