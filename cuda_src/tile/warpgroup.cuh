// Whole matrix products of a warpgroup, on swizzled tiles and fragments.
#pragma once

#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"
#include "tile/fragment.cuh"
#include "tile/swizzled.cuh"

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;

// A tile as an operand. The product sums over its columns, or over its rows if it is transposed.
template <bool kTransposed, int kRows>
struct SharedOperand {
  u32 start;  // in units of 16 bytes

  // The descriptor of the step'th 16 terms of the sum.
  DEVICE u64 operator[](int step) const {
    constexpr u32 kSlab = kRows * 8, kEightRows = 64, kSwizzle128 = 1u << 30;
    const u32 offset = kTransposed ? step * 2 * kEightRows : step / 4 * kSlab + step % 4 * 2;
    return u64(kSwizzle128 | kEightRows) << 32 | (start + offset + ((kTransposed ? kSlab : 1) << 16));
  }
};

template <int kRows, int kColumns>
DEVICE SharedOperand<false, kRows> rows_of(const SwizzledTile<Element, kRows, kColumns>& tile, int first = 0) {
  return {shared_address(&tile) / 16 + first * 8};
}

template <int kRows, int kColumns>
DEVICE SharedOperand<true, kRows> columns_of(const SwizzledTile<Element, kRows, kColumns>& tile, int first = 0) {
  return {shared_address(&tile) / 16 + first / 64 * kRows * 8 + first % 64 / 8};
}

template <int kColumns>
DEVICE void pin(Fragment<kColumns>& fragment) {
  UNROLL
  for (int index = 0; index < kColumns / 2; ++index) pin(fragment.values[index]);
}

template <int kColumns>
DEVICE void pin(RoundedFragment<kColumns>& fragment) {
  UNROLL
  for (int pair = 0; pair < kColumns / 4; ++pair) pin(fragment.steps[pair / 4][pair % 4]);
}

// Starts result = a b, a sum of `kDepth` terms.
template <int kDepth, int kColumns, bool kTransposeA, int kRowsA, bool kTransposeB, int kRowsB>
DEVICE void start_product(Fragment<kColumns>& result, SharedOperand<kTransposeA, kRowsA> a,
                          SharedOperand<kTransposeB, kRowsB> b) {
  wgmma_fence();
  UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma<Element, kColumns>::template from_shared<kTransposeA, kTransposeB>(result.values, a[step], b[step], step > 0);
  }
  wgmma_commit();
}

// Starts sum += a b.
template <int kColumns, int kDepth, bool kTransposeB, int kRowsB>
DEVICE void start_adding_product(Fragment<kColumns>& sum, RoundedFragment<kDepth>& a,
                                 SharedOperand<kTransposeB, kRowsB> b) {
  pin(sum);
  pin(a);
  wgmma_fence();
  UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    Wgmma<Element, kColumns>::template from_registers<kTransposeB>(sum.values, a.steps[step], b[step], true);
  }
  wgmma_commit();
}

// Waits for all products but the newest `kPending`. Name the fragments that those write.
template <int kPending, class... Fragments>
DEVICE void finish_products(Fragments&... results) {
  wgmma_wait<kPending>();
  (pin(results), ...);
}

// Lets `kWarpgroups` warpgroups start their products in turn, so that one's softmax runs under another's products.
template <int kWarpgroups>
class Turns {
 public:
  DEVICE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  DEVICE void wait() const {
    if constexpr (kWarpgroups > 1) named_barrier_wait(1 + warpgroup_, 2 * kWarpgroupThreads);
  }

  DEVICE void pass() const {
    if constexpr (kWarpgroups > 1) named_barrier_arrive(1 + (warpgroup_ + 1) % kWarpgroups, 2 * kWarpgroupThreads);
  }

 private:
  int warpgroup_;
};
