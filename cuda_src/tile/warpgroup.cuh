// Whole matrix products of a warpgroup, on swizzled tiles and fragments.
#pragma once

#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"
#include "tile/fragment.cuh"
#include "tile/swizzled.cuh"

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;

// A tile as an operand. The product sums over its columns, or over its rows if it is transposed.
template <class T, bool kTransposed, int kRows>
struct SharedOperand {
  u32 start;  // in units of 16 bytes

  // The descriptor of the step'th 16 terms of the sum.
  DEVICE u64 operator[](int step) const {
    constexpr u32 kSlab = kRows * 8, kEightRows = 64, kSwizzle128 = 1u << 30;
    const u32 offset = kTransposed ? step * 2 * kEightRows : step / 4 * kSlab + step % 4 * 2;
    // What `start` adds here is 0. A constant half would be set anew for each step, in an instruction of its own.
    const u32 layout = (kSwizzle128 | kEightRows) + (start >> 20);
    return u64(layout) << 32 | (start + offset + ((kTransposed ? kSlab : 1) << 16));
  }
};

// Unless it is pinned, each step's descriptor is worked out before the loops, and keeps a register through them.
DEVICE u32 operand_start(const void* tile, int chunks) {
  constexpr u32 kWithinBlock = kClusterBlocks > 1 ? (1 << 24) - 1 : ~0u;  // the bits above name the block
  u32 start = (shared_address(tile) & kWithinBlock) / 16 + chunks;
  pin(start);
  return start;
}

template <class T, int kRows, int kColumns>
DEVICE SharedOperand<T, false, kRows> rows_of(const SwizzledTile<T, kRows, kColumns>& tile, int first = 0) {
  return {operand_start(&tile, first * 8)};
}

template <class T, int kRows, int kColumns>
DEVICE SharedOperand<T, true, kRows> columns_of(const SwizzledTile<T, kRows, kColumns>& tile, int first = 0) {
  return {operand_start(&tile, first / 64 * kRows * 8 + first % 64 / 8)};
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

// Starts result = a b, a sum of `kDepth` terms. The first `kHeld` columns of a come from the registers `held`, and so
// cost shared memory no bandwidth.
template <int kDepth, int kHeld = 0, class T, int kColumns, bool kTransposeA, int kRowsA, bool kTransposeB, int kRowsB>
DEVICE void start_product(Fragment<kColumns>& result, SharedOperand<T, kTransposeA, kRowsA> a,
                          SharedOperand<T, kTransposeB, kRowsB> b, u32 (*held)[4] = nullptr) {
  using Product = Wgmma<T, kColumns>;
  UNROLL
  for (int pair = 0; pair < kHeld / 4; ++pair) pin(held[pair / 4][pair % 4]);
  wgmma_fence();
  UNROLL
  for (int step = 0; step < kHeld / 16; ++step)
    Product::template from_registers<kTransposeB>(result.values, held[step], b[step], step > 0);
  UNROLL
  for (int step = kHeld / 16; step < kDepth / 16; ++step)
    Product::template from_shared<kTransposeA, kTransposeB>(result.values, a[step], b[step], step > 0);
  wgmma_commit();
}

// Starts sum += a b. One instruction's sums must fit the registers that a thread starts with, so a large block adds to
// the first two slabs apart.
//
// Each 16 terms hold the warp up until those before them have begun. It may use that time for `between(gap)`, and each
// 16 then count as a product of their own.
template <class T, int kColumns, int kDepth, bool kTransposeB, int kRowsB, class... Work>
DEVICE void start_adding_product(Fragment<kColumns>& sum, RoundedFragment<kDepth>& a,
                                 SharedOperand<T, kTransposeB, kRowsB> b, Work... between) {
  constexpr int kApart = kTransposeB && kThreads > 384 && kColumns > 192 ? 128 : 0;
  auto add = [](auto& part, const u32(&left)[4], u64 right) {
    Wgmma<T, 2 * sizeof(part) / sizeof(float)>::template from_registers<kTransposeB>(part, left, right, true);
  };
  pin(sum);
  pin(a);
  wgmma_fence();
  UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    if (step > 0) ((wgmma_commit(), keep_order(), between(step - 1), keep_order(), wgmma_fence()), ...);
    if constexpr (kApart > 0) add(reinterpret_cast<float (&)[kApart / 2]>(sum.values), a.steps[step], b[step]);
    add(reinterpret_cast<float (&)[(kColumns - kApart) / 2]>(sum.values[kApart / 2]), a.steps[step],
        b[step] + kApart / 8 * kRowsB);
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
