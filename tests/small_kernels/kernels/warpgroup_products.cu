// out (64 x kColumns) = a (64 x 64) b (64 x kColumns), loaded by TMA, for every layout of the operands.
#include "generated/variant.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kSlabs = ceil_div(kColumns, 64), kSlabBytes = 64 * 128;

// Each operand twice, in slabs of 64 x 64: with the summed axis contiguous, and transposed.
struct Shared {
  u8 a[2][kSlabBytes], b[2][kSlabs][kSlabBytes];
  Barrier full;
};

template <bool kTranspose>
DEVICE u64 describe(const void* tile, int step) {
  const u32 address = shared_address(tile) + step * (kTranspose ? 16 * 128 : 32);
  return address >> 4 | (kTranspose ? kSlabBytes >> 4 : 1) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

template <bool kInRegisters, bool kTransposeA, bool kTransposeB>
DEVICE void multiply(Shared& shared, const u32* a_pairs, float* out) {
  const int lane = lane_index(), row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  u32 a[4][4];
  float d[kColumns / 2];
  UNROLL
  for (int i = 0; i < 16; ++i) {
    a[i / 4][i % 4] = a_pairs[(row + i % 2 * 8) * 32 + i / 2 * 4 + lane % 4];
    pin(a[i / 4][i % 4]);
  }
  UNROLL
  for (int i = 0; i < kColumns / 2; ++i) {
    d[i] = 1000;  // the first step must ignore it
    pin(d[i]);
  }
  wgmma_fence();
  UNROLL
  for (int step = 0; step < 4; ++step) {
    using Instruction = Wgmma<Element, kColumns>;
    const u64 b = describe<kTransposeB>(shared.b[kTransposeB], step);
    if constexpr (kInRegisters) {
      Instruction::from_registers<kTransposeB>(d, a[step], b, step > 0);
    } else {
      const u64 a_tile = describe<kTransposeA>(shared.a[kTransposeA], step);
      Instruction::from_shared<kTransposeA, kTransposeB>(d, a_tile, b, step > 0);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  UNROLL
  for (int i = 0; i < kColumns / 2; ++i) {
    pin(d[i]);
    out[(row + i / 2 % 2 * 8) * kColumns + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) warpgroup_products(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.full.initialize(1);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp_index() == 0 && elect_one()) {
    shared.full.arrive_and_expect(sizeof shared.a + sizeof shared.b);
    tma_load(shared.a[0], params.maps[0], shared.full, 0, 0, 0, 0, 0);
    tma_load(shared.a[1], params.maps[1], shared.full, 0, 0, 0, 0, 0);
    for (int slab = 0; slab < kSlabs; ++slab) {
      tma_load(shared.b[0][slab], params.maps[2], shared.full, 0, 64 * slab, 0, 0, 0);
      tma_load(shared.b[1][slab], params.maps[3], shared.full, 64 * slab, 0, 0, 0, 0);
    }
  }
  shared.full.wait(0);
  const u32* a = static_cast<u32*>(params.arrays[0]);
  float* out = static_cast<float*>(params.arrays[1]);
  constexpr int kSize = 64 * kColumns;
  multiply<false, false, false>(shared, a, out);
  multiply<false, false, true>(shared, a, out + kSize);
  multiply<false, true, false>(shared, a, out + 2 * kSize);
  multiply<false, true, true>(shared, a, out + 3 * kSize);
  multiply<true, false, false>(shared, a, out + 4 * kSize);
  multiply<true, false, true>(shared, a, out + 5 * kSize);
}
