// The matrix instructions of one warp. Lane 4g + t holds columns 2t and 2t + 1 of row g of every 8 x 8 matrix.
#include "runtime.h"

namespace emulator {
namespace {

struct Operands {
  float* d;
  u16 a[8], b[4];
};

template <bool kBfloat>
void multiply(void* const* lanes) {
  float a[16][16];
  Floats b[16], d[16];
  for (int lane = 0; lane < 32; ++lane) {
    const Operands& own = *static_cast<Operands*>(lanes[lane]);
    const int group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = widen<kBfloat>(own.a[i]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      reinterpret_cast<float*>(&b[pair + i % 2 + i / 2 * 8])[group] = widen<kBfloat>(own.b[i]);
  }
  for (int row = 0; row < 16; ++row) {
    Floats sum = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k];
    d[row] = sum;
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* own = static_cast<Operands*>(lanes[lane])->d;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) own[i] += d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

struct WideOperands {
  float* d;
  u32 a[4], b[2];
};

// Lane 4g + t holds terms t and t + 4. As on the hardware, factors are cut to 11 bits and sums to 24.
void multiply_tf32(void* const* lanes) {
  auto of = [&](int lane) -> WideOperands& { return *static_cast<WideOperands*>(lanes[lane]); };
  auto cut = [](u32 bits) -> double { return __builtin_bit_cast(float, bits & 0xffffe000); };
  using Doubles = double __attribute__((vector_size(64)));
  double a[16][8];
  Doubles b[8], d[16];
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = cut(of(lane).a[i]);
    for (int i = 0; i < 2; ++i) reinterpret_cast<double*>(&b[lane % 4 + i * 4])[lane / 4] = cut(of(lane).b[i]);
  }
  for (int row = 0; row < 16; ++row) {
    Doubles sum = {};
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) sum += a[row][k] * b[k];
    d[row] = sum;
  }
  for (int lane = 0; lane < 32; ++lane) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const double sum = of(lane).d[i] + d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      of(lane).d[i] = __builtin_bit_cast(double, __builtin_bit_cast(u64, sum) >> 29 << 29);
    }
  }
}

struct Transfer {
  u16* row;
  u16* registers;
  int count;
};

template <bool kStore, bool kTranspose>
void transfer(void* const* lanes) {
  auto of = [&](int lane) -> Transfer& { return *static_cast<Transfer*>(lanes[lane]); };
  for (int matrix = 0; matrix < of(0).count; ++matrix) {
    for (int row = 0; row < 8; ++row) {
      u16* shared = of(8 * matrix + row).row;
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) {
        const int element = kTranspose ? 8 * column + row : 8 * row + column;
        u16& held = of(element / 2).registers[2 * matrix + element % 2];
        kStore ? shared[column] = held : held = shared[column];
      }
    }
  }
}

Transfer describe(const char* name, const void* row, const unsigned* matrices, int count) {
  if (int(current_thread % 32) < 8 * count) check_shared(name, row, 16, 16);
  return {(u16*)row, (u16*)matrices, count};
}

}  // namespace

void mma(bool bfloat, float* d, const unsigned* a, unsigned b0, unsigned b1) {
  Operands own{d};
  const u32 b[2] = {b0, b1};
  memcpy(own.a, a, sizeof own.a);
  memcpy(own.b, b, sizeof own.b);
  collective("mma", &own, bfloat ? multiply<true> : multiply<false>);
}

void mma_tf32(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  WideOperands own{d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  collective("mma", &own, multiply_tf32);
}

void load_matrices(unsigned* matrices, int count, const void* row, bool transpose) {
  Transfer own = describe("load_matrices", row, matrices, count);
  collective("load_matrices", &own, transpose ? transfer<false, true> : transfer<false, false>);
}

void store_matrices(void* row, const unsigned* matrices, int count, bool transpose) {
  Transfer own = describe("store_matrices", row, matrices, count);
  if (int(current_thread % 32) < 8 * count) note_shared_write(row, 16);
  collective("store_matrices", &own, transpose ? transfer<true, true> : transfer<true, false>);
}

}  // namespace emulator
