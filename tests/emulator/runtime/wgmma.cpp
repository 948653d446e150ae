// A warpgroup's products. One happens when the first warp waits for it, and its operands must not have changed since
// it was issued.
#include <algorithm>
#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

struct Pending {
  Product product;
  u64 group;
  u64 a_digests[4], b_digest;
  struct {
    float* d;
    const unsigned* a_registers;
    u16 a[8];
  } threads[128];
};

struct Warpgroup {
  std::deque<Pending> pending;
  u64 finished, issued[4], committed[4], commits;
  bool fenced[4];
} warpgroups[kMaxThreads / 128];

Warpgroup& own_warpgroup() {
  if ((thread_index() | 127) >= launch.threads) fail("wgmma in a warpgroup of fewer than four warps");
  return warpgroups[current_thread / 128];
}

int own_warp() { return current_thread / 32 % 4; }

// Calls `visit` with the address of every 8 contiguous elements of an operand's `rows` from `first_row`, and with
// the row and the k of the first. A row is an index of M or N. The elements run along k unless `transposed`.
template <class Visit>
void visit_chunks(u64 descriptor, bool transposed, int first_row, int rows, Visit visit) {
  auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  for (int row = first_row; row < first_row + rows; row += transposed ? 8 : 1) {
    for (int k = 0; k < 16; k += transposed ? 1 : 8) {
      const u32 offset = transposed ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                    : row / 8 * stride + row % 8 * 128 + k * 2;
      visit(swizzle(start + offset), row, k);
    }
  }
}

u64 check_and_digest(u64 descriptor, bool transposed, int first_row, int rows) {
  if ((descriptor & ~0x3fff'3fff'3fffull) != 1ull << 62) {
    fail("wgmma descriptor %#lx: only the 128-byte swizzle with no base offset is emulated", descriptor);
  }
  // The rank spills into the leading offset, which only some layouts use. No swizzled tile sets that bit.
  if (descriptor & current_rank << 20) {
    fail("wgmma descriptor %#lx holds the block's rank: mask it off the shared address", descriptor);
  }
  u64 digest = 0;
  visit_chunks(descriptor, transposed, first_row, rows, [&](u32 address, int, int) {
    check_shared("wgmma operand", shared_window + address, 16, 16);
    check_fenced("wgmma", address);
    digest = mix(digest, shared_window + address);
  });
  return digest;
}

template <bool kBfloat>
void read(float (&values)[16][256], u64 descriptor, bool transposed, int first_row, int rows, u64 digest_at_issue) {
  u64 digest = 0;
  visit_chunks(descriptor, transposed, first_row, rows, [&](u32 address, int row, int k) {
    const u16* chunk = reinterpret_cast<const u16*>(shared_window + address);
    float* first = &values[k][row];
    const int step = transposed ? 1 : 256;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) first[i * step] = widen<kBfloat>(chunk[i]);
    digest = mix(digest, chunk);
  });
  if (digest != digest_at_issue) {
    fail("the wgmma operand at shared offset %ld changed between the product's issue and its wait",
         long(descriptor & 0x3fff) * 16 - kSharedOrigin);
  }
}

template <bool kBfloat>
void multiply(const Pending& pending) {
  const Product& product = pending.product;
  alignas(64) static float a[16][256], b[16][256];
  read<kBfloat>(b, product.b, product.transpose_b, 0, product.columns, pending.b_digest);
  for (int thread = 0; thread < 128; ++thread) {
    const auto& own = pending.threads[thread];
    if (product.a_registers) {
      if (memcmp(own.a, own.a_registers, sizeof own.a)) {
        fail("the registers of a wgmma operand changed, or left their scope, between the product's issue and its wait");
      }
      const int row = thread / 32 * 16 + thread % 32 / 4, pair = thread % 4 * 2;
      for (int i = 0; i < 8; ++i) a[pair + i % 2 + i / 4 * 8][row + i / 2 % 2 * 8] = widen<kBfloat>(own.a[i]);
    } else if (thread % 32 == 0) {
      read<kBfloat>(a, product.a, product.transpose_a, thread / 2, 16, pending.a_digests[thread / 32]);
    }
  }
  // Four neighbouring threads hold two rows, eight apart.
  for (int quad = 0; quad < 32; ++quad) {
    const int row = quad / 8 * 16 + quad % 8;
    for (int column = 0; column < product.columns; column += 8) {
      Floats upper = {}, lower = {};
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) {
        const Floats factor = *reinterpret_cast<Floats*>(&b[k][column]);
        upper += a[k][row] * factor;
        lower += a[k][row + 8] * factor;
      }
#pragma GCC unroll 4
      for (int t = 0; t < 4; ++t) {
        using Four = float __attribute__((vector_size(16), aligned(4)));
        Four& d = *reinterpret_cast<Four*>(pending.threads[4 * quad + t].d + column / 2);
        const Four sum = {upper[2 * t], upper[2 * t + 1], lower[2 * t], lower[2 * t + 1]};
        d = product.accumulate ? d + sum : sum;
      }
    }
  }
}

bool same_instruction(const Product& x, const Product& y) {
  return x.b == y.b && x.columns == y.columns && x.accumulate == y.accumulate && x.a == y.a &&
         x.transpose_a == y.transpose_a && x.transpose_b == y.transpose_b && !x.a_registers == !y.a_registers;
}

void issue(void* const* lanes) {
  Warpgroup& group = own_warpgroup();
  const int warp = own_warp();
  const Product& product = *static_cast<Product*>(lanes[0]);
  if (!group.fenced[warp]) fail("wgmma before any wgmma_fence");
  const u64 index = group.issued[warp]++ - group.finished;
  if (index > group.pending.size()) fail("the warps of a warpgroup issue different numbers of products");
  if (index == group.pending.size()) {
    group.pending.push_back({product, group.committed[warp]});
    group.pending.back().b_digest = check_and_digest(product.b, product.transpose_b, 0, product.columns);
  }
  Pending& pending = group.pending[index];
  if (!product.a_registers) pending.a_digests[warp] = check_and_digest(product.a, product.transpose_a, 16 * warp, 16);
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    if (!same_instruction(own, pending.product) || pending.group != group.committed[warp]) {
      fail("divergent warp collective: the threads of a warpgroup disagree about a wgmma");
    }
    auto& thread = pending.threads[32 * warp + lane];
    thread = {own.d, own.a_registers};
    if (own.a_registers) memcpy(thread.a, own.a_registers, sizeof thread.a);
  }
}

}  // namespace

void begin_cluster_wgmma() {
  for (u32 index = 0; index < thread_numbers() / 128; ++index) warpgroups[index] = {};
}

void wgmma(const Product& product) { collective("wgmma", const_cast<Product*>(&product), issue); }

void wgmma_fence() {
  collective("wgmma_fence", nullptr, [](void* const*) { own_warpgroup().fenced[own_warp()] = true; });
}

void wgmma_commit() {
  collective("wgmma_commit", nullptr, [](void* const*) {
    ++own_warpgroup().committed[own_warp()];
    wake(own_warpgroup().commits);
  });
}

// A product is the whole warpgroup's: one warp's wait shows that all four have finished with its operands.
void wgmma_wait(int pending) {
  collective("wgmma_wait");
  Warpgroup& group = own_warpgroup();
  const long needed = long(group.committed[own_warp()]) - pending;
  auto outstanding = [&] { return !group.pending.empty() && long(group.pending.front().group) < needed; };
  while (outstanding() && long(*std::min_element(group.committed, group.committed + 4)) < needed) {
    sleep_on(group.commits, group.commits, "wgmma_wait, for the rest of the warpgroup");
  }
  if (outstanding()) give_way("wgmma_wait");
  while (outstanding()) {
    const Pending& oldest = group.pending.front();
    if (*std::min_element(group.issued, group.issued + 4) <= group.finished) {
      fail("the warps of a warpgroup issue different numbers of products");
    }
    oldest.product.bfloat ? multiply<true>(oldest) : multiply<false>(oldest);
    group.pending.pop_front();
    ++group.finished;
  }
}

}  // namespace emulator
