// The copy engine, and a pipeline between warps. `numbers[0]` chooses the part.
#include "generated/variant.cuh"
#include "ptx/tma.cuh"

constexpr int kBoxElements = 16 * 64, kChunk = 32;

struct Shared {
  u16 box[kBoxElements];
  float stages[2][kChunk], doubled[kChunk];
  Barrier full[2], empty[2];
};

// Copies the box at `numbers[1]` to `numbers[5]` out of shared memory as it lies there.
DEVICE void copy_box(Shared& shared, const Params& params) {
  const int* corner = params.numbers + 1;
  if (threadIdx.x == 0) {
    tma_prefetch(params.maps[0], corner[0], corner[1], corner[2], corner[3], corner[4]);
    shared.full[0].arrive_and_expect(sizeof shared.box);
    tma_load(shared.box, params.maps[0], shared.full[0], corner[0], corner[1], corner[2], corner[3], corner[4]);
  }
  shared.full[0].wait(0);
  for (int i = threadIdx.x; i < kBoxElements; i += kThreads) static_cast<u16*>(params.arrays[0])[i] = shared.box[i];
}

// Warp 0 loads `numbers[1]` chunks, warp 1 doubles them, and warp 2 adds them to the result.
DEVICE void add_doubled(Shared& shared, const Params& params) {
  constexpr int kBytes = sizeof shared.doubled, kWritten = 1, kRead = 2;
  const int warp = warp_index(), lane = lane_index(), chunks = params.numbers[1];
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int stage = chunk % 2, parity = chunk / 2 % 2;
    if (warp == 0 && lane == 0) {
      shared.empty[stage].wait(parity ^ 1);
      shared.full[stage].arrive_and_expect(kBytes);
      bulk_load(shared.stages[stage], static_cast<float*>(params.arrays[0]) + chunk * kChunk, kBytes,
                shared.full[stage]);
    } else if (warp == 1) {
      shared.full[stage].wait(parity);
      if (chunk > 0) named_barrier_wait(kRead, 64);
      shared.doubled[lane] = 2 * shared.stages[stage][lane];
      fence_async_proxy();
      shared.empty[stage].arrive();
      named_barrier_arrive(kWritten, 64);
    } else if (warp == 2) {
      named_barrier_wait(kWritten, 64);
      if (lane == 0) {
        bulk_add(static_cast<float*>(params.arrays[1]) + chunk * kChunk, shared.doubled, kBytes);
        bulk_commit();
        bulk_wait_read<0>();
      }
      __syncwarp();
      if (chunk + 1 < chunks) named_barrier_arrive(kRead, 64);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) engine_copies(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < 2) {
    shared.full[threadIdx.x].initialize(1);
    shared.empty[threadIdx.x].initialize(32);
    fence_async_proxy();
  }
  __syncthreads();
  params.numbers[0] == 0 ? copy_box(shared, params) : add_doubled(shared, params);
}
