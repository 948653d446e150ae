// The forward pass on Hopper: one persistent block per SM, wgmma for the products and TMA for the loads.
//
// Warps. The first finds the tiles, mails them to all others and loads Q. The next two load K and V through the copy
// engine. Where a cache is fp8 or must go row by row, the whole first warpgroup does all of that, or a second one
// takes over K and the finding. Each further warpgroup owns 64 queries of the tile, which may be of several heads. They
// take turns on the tensor cores: in its turn, a warpgroup multiplies Q with one key tile and the weights of the one
// before with V, and then it computes the new weights.
//
// Shared memory. A ring each for Q, K and V. An outbox for each warp's output, or else the outboxes borrow a stage of K
// or V at the end of each tile. For an fp8 cache, a place where rows land.
//
// Barriers. A stage is filled when its bytes are ready, and free when every warp that reads it has released it. K and V
// share theirs if one warpgroup loads both. A warp that has the copy engine bring its fp8 has a barrier for that. Once
// Q's stage is free, no warp reads the tile's last keys any more, and the outboxes may take their place.
//
// Pairs. Two blocks may attend to different queries of one KV head, and each fill half of both their stages of K. Such
// a stage is free when the warps of both have released it.
#include "kernels/forward_hopper/attending.cuh"
#include "kernels/forward_hopper/loading.cuh"
#include "ptx/grid.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1) IN_CLUSTERS
    forward_hopper(const __grid_constant__ HopperParams params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.mailbox.initialize(4 * kConsumers + (kLoadsRows ? kLoaderWarps - 1 : 2));
    shared.q_barriers.initialize(1, 4 * kConsumers);
    shared.k_barriers.initialize(4 * kConsumers * kClusterBlocks);
    shared.v_barriers.initialize(4 * kConsumers);
    if constexpr (kLandsBoxes) (*shared.landing).initialize();
    fence_async_proxy();
  }
  kIsPaired ? synchronize_cluster() : __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < kLoaderWarps) {
    if constexpr (kConsumers > 1) shrink_registers<kLoaderRegisters>();
    if constexpr (!kLoadsRows) {
      load_boxes(params, shared, warp);
    } else if (warp < 4) {
      load_rows<kSharesRing, true>(params, shared, warp);
    } else {
      load_rows<true, false>(params, shared, warp - 4);
    }
  } else {
    if constexpr (kConsumers > 1) grow_registers<kConsumerRegisters>();
    AttendingWarp(params, shared, warp - kLoaderWarps).run();
  }
  if constexpr (kIsPaired) synchronize_cluster();  // The other block may still reach into this one.
}
