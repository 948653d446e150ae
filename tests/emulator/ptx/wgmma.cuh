#pragma once

#include "ptx/types.cuh"

template <class Element, int kColumns>
struct Wgmma {
  static_assert(kColumns % 8 == 0 && kColumns >= 8 && kColumns <= 256);
  static constexpr bool kBfloat = kSame<Element, bfloat16>;

  template <bool kTransposeA, bool kTransposeB>
  static DEVICE void from_shared(float (&d)[kColumns / 2], u64 a, u64 b, bool accumulate) {
    emulator::wgmma({d, nullptr, a, b, kColumns, kBfloat, kTransposeA, kTransposeB, accumulate});
  }

  template <bool kTransposeB>
  static DEVICE void from_registers(float (&d)[kColumns / 2], const u32 (&a)[4], u64 b, bool accumulate) {
    emulator::wgmma({d, a, 0, b, kColumns, kBfloat, false, kTransposeB, accumulate});
  }
};

DEVICE void wgmma_fence() { emulator::wgmma_fence(); }
DEVICE void wgmma_commit() { emulator::wgmma_commit(); }

template <int kPending>
DEVICE void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

DEVICE void pin(float&) {}
DEVICE void pin(u32&) {}

DEVICE void keep_order() {}

template <int kCount>
DEVICE void compute_first(float (&)[kCount]) {}

template <int kRegisters>
DEVICE void shrink_registers() {
  static_assert(kRegisters % 8 == 0 && kRegisters >= 24 && kRegisters <= 256);
  emulator::collective("setmaxnreg");
}

template <int kRegisters>
DEVICE void grow_registers() {
  shrink_registers<kRegisters>();
}
