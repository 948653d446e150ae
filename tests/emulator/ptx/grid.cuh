#pragma once

#include "ptx/types.cuh"

constexpr bool kCanStartEarly = __CUDA_ARCH__ >= 900;

// Emulated launches never overlap.
DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_previous_kernel() {}
DEVICE void forget_earlier_reads() {}

DEVICE void prefetch_to_l2(const void* global, int bytes) {
  emulator::check_global("prefetch_to_l2", global, bytes, 16, false);
}

DEVICE void prefetch_to_l2(const void* global) { emulator::check_global("prefetch_to_l2", global, 1, 1, false); }
