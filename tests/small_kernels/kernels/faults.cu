// Planted faults, for the emulator alone. `numbers[0]` chooses one; `numbers[1]` is 1 to plant it and 0 to leave it
// out.
#include "generated/variant.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/math.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

struct Shared {
  u32 tile[64 * 32];
  Barrier full, empty;
  float values[kThreads];
};

struct Case {
  Shared& shared;
  float *input, *output;  // kThreads floats each
  int planted, thread;

  // Each of these is reported.

  DEVICE void missing_arrival() {
    if (thread == 0 && !planted) shared.full.arrive();
    shared.full.wait(0);
  }

  DEVICE void load(int expected_bytes) {
    if (thread != 0) return;
    shared.full.arrive_and_expect(expected_bytes);
    bulk_load(shared.values, input, sizeof shared.values, shared.full);
  }

  DEVICE void wrong_byte_count() {
    load(sizeof shared.values + 16 * planted);
    shared.full.wait(0);
  }

  DEVICE void abandoned_load() {
    load(sizeof shared.values);
    if (!planted) shared.full.wait(0);
  }

  DEVICE void wrong_thread_count() { named_barrier_wait(1, kThreads + 32 * planted); }

  DEVICE void uninitialised_barrier() { (&shared.empty)[planted].wait(1); }

  DEVICE void absent_lane() {
    if (thread >= planted) __syncwarp();
  }

  DEVICE void mixed_collectives() { thread < planted ? __any_sync(kAllLanes, 1) : __shfl_sync(kAllLanes, 1, 0); }

  DEVICE void global_load() { output[thread] = input[thread + planted]; }
  DEVICE void global_store() { output[thread - planted] = 0; }
  DEVICE void store_to_input() { (planted ? input : output)[thread] = 0; }
  DEVICE void shared_store() { shared.values[thread + planted] = 0; }
  DEVICE void global_copy() { cp_async(shared.values, input + kThreads - 4 + 4 * planted, true); }
  DEVICE void misaligned_copy() { cp_async(shared.values + planted, input, true); }
  DEVICE void misaligned_vector() { *reinterpret_cast<Vector<float, 4>*>(output + 2 * planted) = {}; }
  DEVICE void wide_shift() { output[thread] = 1u << (31 + planted); }
  DEVICE void division_by_zero() { output[thread] = thread / (1 - planted); }

  DEVICE void endless_loop() {
    while (planted) {
    }
  }

  DEVICE void endless_barriers() {
    while (__syncthreads_or(planted)) {
    }
  }

  DEVICE void fill_tile(bool fence) {
    for (int i = thread; i < 64 * 32; i += kThreads) shared.tile[i] = pack<bfloat16>(1, 1);
    if (fence) fence_async_proxy();
    __syncthreads();
  }

  DEVICE void start_product(float (&d)[4], const u32 (&a)[4]) {
    wgmma_fence();
    Wgmma<bfloat16, 8>::from_registers<false>(d, a, shared_address(shared.tile) >> 4 | 64ull << 32 | 1ull << 62, true);
    wgmma_commit();
  }

  DEVICE void missing_fence() {
    fill_tile(!planted);
    if (thread >= 128) return;
    float d[4] = {};
    const u32 a[4] = {};
    start_product(d, a);
    wgmma_wait<0>();
  }

  DEVICE void registers_reused() {
    fill_tile(true);
    if (thread >= 128) return;
    float d[4] = {};
    u32 a[4] = {};
    start_product(d, a);
    a[0] = planted;
    wgmma_wait<0>();
  }

  DEVICE void stage_released_early() {
    fill_tile(true);
    if (thread < 128) {
      float d[4] = {};
      const u32 a[4] = {};
      start_product(d, a);
      if (!planted) wgmma_wait<0>();
      if (thread == 0) shared.empty.arrive();
      wgmma_wait<0>();
    } else if (thread == 128) {
      shared.empty.wait(0);
      shared.full.arrive_and_expect(16);
      bulk_load(shared.tile, input, 16, shared.full);
      shared.full.wait(0);
    }
  }

  // Each of these copies the input to the output, and spoils it if planted.

  DEVICE void unwritten_shared_memory() {
    if (!planted) shared.values[thread] = input[thread];
    output[thread] = shared.values[thread];
  }

  DEVICE void early_read_of_bulk_load() {
    load(sizeof shared.values);
    if (!planted) shared.full.wait(0);
    output[thread] = shared.values[thread];
    shared.full.wait(0);
  }

  DEVICE void early_read_of_cp_async() {
    if (thread % 4 == 0) cp_async(shared.values + thread, input + thread, true);
    cp_async_commit();
    planted ? cp_async_wait<1>() : cp_async_wait<0>();
    __syncthreads();
    output[thread] = shared.values[thread];
  }

  DEVICE void early_read_of_accumulators() {
    fill_tile(true);
    float d[4] = {-16};
    const u32 ones = pack<bfloat16>(1, 1), a[4] = {ones, ones, ones, ones};
    if (thread < 128) {
      start_product(d, a);
      planted ? wgmma_wait<1>() : wgmma_wait<0>();
    }
    output[thread] = input[thread] + (thread < 128 ? d[0] : 0);
    if (thread < 128) wgmma_wait<0>();
  }

  DEVICE void early_reuse_after_bulk_add() {
    shared.values[thread] = input[thread];
    fence_async_proxy();
    __syncthreads();
    if (thread != 0) return;
    bulk_add(output, shared.values, sizeof shared.values);
    bulk_commit();
    if (!planted) bulk_wait_read<0>();
    shared.values[0] = 0;
    bulk_wait_read<0>();
  }

  DEVICE void missing_syncthreads() {
    shared.values[kThreads - 1 - thread] = input[kThreads - 1 - thread];
    planted ? __syncwarp() : __syncthreads();
    output[thread] = shared.values[thread];
  }

  DEVICE void missing_syncwarp() {
    shared.values[thread ^ 1] = input[thread ^ 1];
    if (!planted) __syncwarp();
    output[thread] = shared.values[thread];
  }
};

// The test writes out this list.
constexpr void (Case::* kCases[])() = {CASES};

extern "C" __global__ void __launch_bounds__(kThreads, 1) faults(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared) == kSharedBytes);
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.full.initialize(1);
    shared.empty.initialize(1);
  }
  __syncthreads();
  float *input = static_cast<float*>(params.arrays[0]), *output = static_cast<float*>(params.arrays[1]);
  Case chosen{shared, input, output, params.numbers[1], int(threadIdx.x)};
  (chosen.*kCases[params.numbers[0]])();
}
