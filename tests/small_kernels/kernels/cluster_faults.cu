// Like faults.cu, for clusters of two blocks. Block 1 sends, and block 0 receives.
#include "generated/variant.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

struct Shared {
  u32 tile[8 * 32];
  float values[kThreads];
  Barrier full, late;
  int numbers[kThreads];
};

struct Case {
  Shared& shared;
  float *input, *output;  // kThreads floats each
  int planted, thread;
  bool sends;

  DEVICE void fill(bool fence = true) {
    if (!sends) return;
    shared.values[thread] = input[thread];
    if (fence) fence_async_proxy();
    __syncthreads();
  }

  DEVICE void copy(u32 block = 0, int bytes = sizeof(Shared::values)) {
    if (sends && thread == 0) bulk_copy_to_block(block, shared.values, bytes, shared.full);
  }

  DEVICE void receive(int bytes = sizeof(Shared::values)) {
    if (sends) return;
    if (thread == 0) shared.full.arrive_and_expect(bytes);
    shared.full.wait(0);
  }

  DEVICE void send(u32 block, int bytes, bool fence) {
    fill(fence);
    copy(block, bytes);
    receive();
    synchronize_cluster();
  }

  // Each of these is reported.

  DEVICE void copy_to_itself() { send(planted, sizeof shared.values, true); }
  DEVICE void block_outside_cluster() { send(2 * planted, sizeof shared.values, true); }
  DEVICE void short_copy() { send(0, sizeof shared.values - 16 * planted, true); }
  DEVICE void ragged_copy() { send(0, sizeof shared.values - 4 * planted, true); }
  DEVICE void unfenced_source() { send(0, sizeof shared.values, !planted); }

  DEVICE void source_reused() {
    fill();
    copy();
    if (planted && sends && thread == 0) shared.values[kThreads - 1] = 0;
    receive();
    synchronize_cluster();
  }

  DEVICE void sender_ends_early() {
    fill();
    copy();
    if (planted && sends) return;
    synchronize_cluster();
    receive();
    synchronize_cluster();
  }

  DEVICE void abandoned_store() {
    if (sends && thread == 0) store_in_block(0, shared.numbers[0], 1, shared.full);
    synchronize_cluster();
    if (!planted) receive(4);
  }

  DEVICE void receiver_has_ended() {
    if (planted && !sends) return;
    synchronize_cluster();
    if (sends && thread == 0) arrive_in_block(0, shared.full);
    synchronize_cluster();
  }

  DEVICE void uninitialised_remote_barrier() {
    if (thread == 0 && (sends || !planted)) shared.late.initialize(1);
    synchronize_cluster();
    if (sends && thread == 0) arrive_in_block(0, shared.late);
    synchronize_cluster();
  }

  DEVICE void named_barrier_across_blocks() { named_barrier_wait(1, kThreads << planted); }

  DEVICE void divergent_cluster_barrier() { thread < planted ? __syncwarp() : synchronize_cluster(); }

  DEVICE void rank_in_descriptor() {
    if (thread >= 128) return;
    const u32 address = shared_address(shared.tile) & (planted ? ~0u : 0xffffff), a[4] = {};
    float d[4];
    wgmma_fence();
    Wgmma<bfloat16, 8>::from_registers<false>(d, a, address >> 4 | 64ull << 32 | 1ull << 62, false);
    wgmma_commit();
    wgmma_wait<0>();
  }

  // Each of these is reported when one block gets ahead of the other.

  DEVICE void no_barrier_after_start() {
    if (thread == 0) shared.late.initialize(1);
    planted ? __syncthreads() : synchronize_cluster();
    if (thread == 0) arrive_in_block(!sends, shared.late);
    synchronize_cluster();
  }

  DEVICE void no_barrier_before_end() {
    if (sends && thread == 0) arrive_in_block(0, shared.full);
    if (!planted) synchronize_cluster();
  }

  // Each of these copies the input to the output, and spoils it if planted.

  DEVICE void early_read_of_remote_copy() {
    shared.values[thread] = input[thread];
    fence_async_proxy();
    synchronize_cluster();
    copy();
    synchronize_cluster();
    if (!planted) receive();
    if (!sends) output[thread] = shared.values[thread];
    synchronize_cluster();
    if (planted) receive();
    synchronize_cluster();
  }

  DEVICE void early_read_of_remote_store() {
    shared.numbers[thread] = input[thread];
    synchronize_cluster();
    if (sends) store_in_block(0, shared.numbers[thread], input[thread], shared.full);
    synchronize_cluster();
    if (!planted) receive(sizeof shared.numbers);
    if (!sends) output[thread] = shared.numbers[thread];
    synchronize_cluster();
    if (planted) receive(sizeof shared.numbers);
  }

  DEVICE void memory_of_other_block() {
    fill();
    synchronize_cluster();
    if (sends != planted) output[thread] = shared.values[thread];
  }
};

// The test writes out this list.
constexpr void (Case::* kCases[])() = {CASES};

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(kThreads, 1)
    cluster_faults(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared) == kSharedBytes);
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.full.initialize(1);
  synchronize_cluster();
  float *input = static_cast<float*>(params.arrays[0]), *output = static_cast<float*>(params.arrays[1]);
  Case chosen{shared, input, output, params.numbers[1], int(threadIdx.x), block_in_cluster() == 1};
  (chosen.*kCases[params.numbers[0]])();
}
