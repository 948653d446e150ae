// Asynchronous matrix products of a warpgroup: four warps, starting at a multiple of four.
#pragma once

#include "ptx/types.cuh"

// d (64 x kColumns) = a (64 x 16) b (16 x kColumns), plus d if `accumulate`. A u64 operand is a descriptor of shared
// memory, whose summed axis is contiguous unless it is transposed. The instruction names every register of d, so
// cuflash/_gpu/source.py prints the widths that a kernel needs, each with:
//
//   template <bool kTransposeA, bool kTransposeB>
//   static void from_shared(float (&d)[kColumns / 2], u64 a, u64 b, bool accumulate);
//   template <bool kTransposeB>
//   static void from_registers(float (&d)[kColumns / 2], const u32 (&a)[4], u64 b, bool accumulate);
template <class Element, int kColumns>
struct Wgmma;

#include "generated/wgmma.cuh"

// Orders earlier register accesses before the products that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest `kPending` groups.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a product uses its registers until the wait: this keeps accesses on their side.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// ptxas moves no instruction across this one, which signals no event. What is to stay on its side must be pinned too.
DEVICE void keep_order() { asm volatile("pmevent.mask 0;" ::: "memory"); }

// ptxas moves a wait for products above the arithmetic that was to run under them, unless a branch that needs its
// results lies between. This one only naps, and is not taken unless the last of the values is negative.
template <int kCount>
DEVICE void compute_first(float (&values)[kCount]) {
  pin(values[kCount - 1]);
  if (__builtin_expect(values[kCount - 1] < 0, false)) {
    u32 bits = 0;
    UNROLL
    for (int index = 0; index < kCount; ++index) bits ^= __float_as_uint(values[index]);
    asm volatile("nanosleep.u32 %0;" ::"r"(bits % 2) : "memory");
  }
}

// A warpgroup gives registers back to the block, or waits to get more.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
