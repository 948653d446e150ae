// The blocks of a cluster run at the same time, and reach each other's shared memory; see `Program.cluster_blocks`.
//
// A place in another block is named by the same place in this one. That block must have initialised its barriers, and
// must not have ended. Barriers keep the scope of a block: these only order shared memory, which has no cache, and the
// scope of a cluster would put a fence for global memory into every step.
#pragma once

#include "ptx/barrier.cuh"

DEVICE u32 block_in_cluster() {
  u32 block;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
  return block;
}

// Like `__syncthreads`, for all of its blocks.
DEVICE void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE u32 address_in_block(u32 block, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(block));
  return address;
}

DEVICE void arrive_in_block(u32 block, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(block, &barrier)) : "memory");
}

// The two below count towards the bytes of that block's barrier, and nothing else tells when they are done.
DEVICE void store_in_block(u32 block, int& place, int value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :
               : "r"(address_in_block(block, &place)), "r"(value), "r"(address_in_block(block, &barrier))
               : "memory");
}

// By the copy engine, and never to this block itself. The place and the size are multiples of 16 bytes.
DEVICE void bulk_copy_to_block(u32 block, const void* shared, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(address_in_block(block, shared)), "r"(shared_address(shared)), "r"(bytes),
                 "r"(address_in_block(block, &barrier))
               : "memory");
}
