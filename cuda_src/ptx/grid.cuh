// From Hopper on, a kernel may start before the one ahead of it in the stream has ended; see `Program.starts_early`.
#pragma once

#include "ptx/types.cuh"

constexpr bool kCanStartEarly = __CUDA_ARCH__ >= 900;

// The next kernel may start once all blocks of this one have called this.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Before this, no global memory may be written, and whatever is read may be out of date.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Makes sure that no later read is served by what an earlier one left in L1.
DEVICE void forget_earlier_reads() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Brings aligned multiples of 16 bytes into L2, which is never out of date.
DEVICE void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

// The same for the bytes around one address, which may differ from lane to lane.
DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
