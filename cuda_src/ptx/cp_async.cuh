// Copies from global to shared memory that pass by the registers. Turing lacks them, and copies at once.
#pragma once

#include "ptx/shared.cuh"

// The same place. The compiler forgets how it was found, and so adds an index to it in one instruction.
template <class T>
DEVICE T* opaque_global(T* global) {
  asm("" : "+l"(global));
  return global;
}

// So many units of 2^kShift bytes further on. For a plain sum ptxas multiplies to 64 bits, which holds up the products
// of all warps on the scheduler.
template <int kShift, class T>
DEVICE T* advanced(T* global, i64 units) {
  asm("{.reg .b64 bytes; mov.b64 bytes, {%1, %2}; shl.b64 bytes, bytes, %3; add.s64 %0, %0, bytes;}"
      : "+l"(global)
      : "r"(u32(units)), "r"(u32(units >> 32)), "n"(kShift));
  return global;
}

// Copies 4 or 16 bytes, or writes as many zeros and reads nothing if not `valid`.
template <int kBytes = 16>
DEVICE void cp_async(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ < 800
  using Words = Vector<u32, kBytes / 4>;
  *static_cast<Words*>(shared) = valid ? *static_cast<const Words*>(global) : Words{};
#else
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(valid ? 4 : 0)
                 : "memory");
  }
#endif
}

// The same for 16 bytes that are read only once, so that L2 drops them before anything else.
DEVICE void cp_async_streaming(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ < 800
  cp_async(shared, global, valid);
#else
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
#endif
}

DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest `kPending` groups.
template <int kPending>
DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}
