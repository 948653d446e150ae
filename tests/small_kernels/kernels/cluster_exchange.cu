// For `numbers[0]` rounds, each block of a cluster sends the other a tile and a number through one buffer. The receiver
// multiplies the tile by its transpose, and adds the number.
#include "generated/variant.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

constexpr int kTileWords = 64 * 32, kWarps = kThreads / 32, kWarpWords = kTileWords / kWarps;

// Block r writes entry r of `tiles` and `numbers`.
struct Shared {
  u32 tiles[2][kTileWords];
  int numbers[2];
  Barrier full, empty;
};

DEVICE void send(Shared& shared, const u32* tile, int number) {
  const u32 own = block_in_cluster(), other = own ^ 1;
  const int first = warp_index() * kWarpWords;
  for (int i = first + lane_index(); i < first + kWarpWords; i += 32) shared.tiles[own][i ^ i / 32 % 8 * 4] = tile[i];
  fence_async_proxy();
  __syncwarp();
  if (lane_index() == 0) bulk_copy_to_block(other, shared.tiles[own] + first, 4 * kWarpWords, shared.full);
  if (threadIdx.x == 0) store_in_block(other, shared.numbers[own], number, shared.full);
  __syncwarp();
}

// Each warpgroup takes `kColumns` columns of the product.
DEVICE void multiply(const u32* tile, int number, float* out) {
  const int lane = lane_index(), row = threadIdx.x % 128 / 32 * 16 + lane / 4, first = threadIdx.x / 128 * kColumns;
  const u64 a = shared_address(tile) % (1 << 24) >> 4 | 1 << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
  float d[kColumns / 2];
  UNROLL
  for (int i = 0; i < kColumns / 2; ++i) {
    d[i] = number;
    pin(d[i]);
  }
  wgmma_fence();
  UNROLL
  for (int step = 0; step < 4; ++step)
    Wgmma<Element, kColumns>::from_shared<false, false>(d, a + 2 * step, a + 8 * first + 2 * step, true);
  wgmma_commit();
  wgmma_wait<0>();
  UNROLL
  for (int i = 0; i < kColumns / 2; ++i) {
    pin(d[i]);
    out[(row + i / 2 % 2 * 8) * 64 + first + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  }
}

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(kThreads, 1)
    cluster_exchange(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const u32 other = block_in_cluster() ^ 1;
  if (threadIdx.x == 0) {
    shared.full.initialize(1);
    shared.empty.initialize(kWarps);
    fence_async_proxy();
    u32* facts = static_cast<u32*>(params.arrays[2]) + 3 * blockIdx.x;
    const u32 address = opaque(shared_address(&shared));
    facts[0] = block_in_cluster();
    facts[1] = address >> 24;
    facts[2] = shared_pointer(address) == &shared;
  }
  __syncwarp();
  synchronize_cluster();
  for (int round = 0; round < params.numbers[0]; ++round) {
    const int index = round * gridDim.x + blockIdx.x;
    shared.empty.wait(round % 2 ^ 1);
    send(shared, static_cast<u32*>(params.arrays[0]) + index * kTileWords, index);
    if (threadIdx.x == 0) shared.full.arrive_and_expect(4 * kTileWords + 4);
    shared.full.wait(round % 2);
    __syncwarp();
    multiply(shared.tiles[other], shared.numbers[other], static_cast<float*>(params.arrays[1]) + index * 64 * 64);
    __syncwarp();
    if (lane_index() == 0) arrive_in_block(other, shared.empty);
    __syncwarp();
  }
  synchronize_cluster();
}
