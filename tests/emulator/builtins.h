// What NVRTC gives every program without an include. No system header is used, so that kernels compile quickly.
#pragma once

#include "interface.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : emulator::fail("an assumption is false: %s", #condition))

#define threadIdx (emulator::Index{emulator::thread_index(), 0, 0})
#define blockIdx (emulator::Index{emulator::block_index(), 0, 0})
#define blockDim (emulator::Index{emulator::block_threads(), 1, 1})
#define gridDim (emulator::Index{emulator::grid_blocks(), 1, 1})

extern "C" int printf(const char*, ...);

inline void __trap() { emulator::fail("the kernel traps"); }
inline bool __isGlobal(const void*) { return true; }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline void __syncthreads() { emulator::synchronize_block(false); }
inline int __syncthreads_count(int vote) { return emulator::synchronize_block(vote); }
inline int __syncthreads_or(int vote) { return emulator::synchronize_block(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::synchronize_block(!vote) == 0; }

inline void __syncwarp(unsigned mask = ~0u) { emulator::ballot("__syncwarp", mask, false); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot("__ballot_sync", mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot("__any_sync", mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot("__all_sync", mask, vote) == ~0u; }

// The unary plus promotes small types as CUDA's overloads do.
template <class T>
inline auto __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  union {
    unsigned long long bits;
    decltype(+value) promoted;
  } slot{0};
  slot.promoted = value;
  slot.bits = emulator::shuffle(mask, slot.bits, (threadIdx.x % 32 & -width) | (lane & (width - 1)));
  return slot.promoted;
}

template <class T>
inline auto __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

template <class T>
inline auto __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

template <class T>
inline auto __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x + (threadIdx.x % 32 + distance < 32 ? distance : 0));
}

template <class T>
inline T __ldg(const T* address) {
  return *address;
}

#define EMULATOR_INTEGER(T)                        \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
EMULATOR_INTEGER(int)
EMULATOR_INTEGER(unsigned)
EMULATOR_INTEGER(long long)
EMULATOR_INTEGER(unsigned long long)
inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }

// Fibers switch only where they wait, so a plain update is atomic.
#define EMULATOR_ATOMIC(T, name, result) \
  inline T name(T* address, T value) {   \
    const T old = *address;              \
    *address = result;                   \
    return old;                          \
  }
#define EMULATOR_INTEGER_ATOMICS(T)              \
  EMULATOR_ATOMIC(T, atomicAdd, old + value)     \
  EMULATOR_ATOMIC(T, atomicOr, old | value)      \
  EMULATOR_ATOMIC(T, atomicMin, min(old, value)) \
  EMULATOR_ATOMIC(T, atomicMax, max(old, value)) \
  EMULATOR_ATOMIC(T, atomicExch, value)
EMULATOR_INTEGER_ATOMICS(int)
EMULATOR_INTEGER_ATOMICS(unsigned)
EMULATOR_INTEGER_ATOMICS(unsigned long long)
EMULATOR_ATOMIC(float, atomicAdd, old + value)
EMULATOR_ATOMIC(double, atomicAdd, old + value)
EMULATOR_ATOMIC(unsigned, atomicInc, old >= value ? 0 : old + 1)

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

template <class Half>
unsigned larger_halves(unsigned a, unsigned b) {
  auto larger = [&](int shift) { return (Half(a >> shift) > Half(b >> shift) ? a : b) & 0xffffu << shift; };
  return larger(0) | larger(16);
}
inline unsigned __vmaxs2(unsigned a, unsigned b) { return larger_halves<short>(a, b); }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return larger_halves<unsigned short>(a, b); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int index = 0; index < 4; ++index) result |= (bytes >> 8 * (selector >> 4 * index & 7) & 255) << 8 * index;
  return result;
}

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

#define EMULATOR_UNARY(name)                                       \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
EMULATOR_UNARY(ceil)
EMULATOR_UNARY(exp)
EMULATOR_UNARY(exp2)
EMULATOR_UNARY(expm1)
EMULATOR_UNARY(fabs)
EMULATOR_UNARY(floor)
EMULATOR_UNARY(log)
EMULATOR_UNARY(log1p)
EMULATOR_UNARY(log2)
EMULATOR_UNARY(rint)
EMULATOR_UNARY(sqrt)
EMULATOR_UNARY(tanh)
EMULATOR_UNARY(trunc)

#define EMULATOR_REAL(T, suffix, builtin)                                           \
  inline T fmin##suffix(T a, T b) { return a < b || b != b ? a : b; }               \
  inline T fmax##suffix(T a, T b) { return a > b || b != b ? a : b; }               \
  inline T fma##suffix(T a, T b, T c) { return __builtin_fma##builtin(a, b, c); }   \
  inline T copysign##suffix(T a, T b) { return __builtin_copysign##builtin(a, b); } \
  inline T rsqrt##suffix(T x) { return 1 / sqrt(x); }
EMULATOR_REAL(float, f, f)
EMULATOR_REAL(float, , f)
EMULATOR_REAL(double, , )

#define EMULATOR_OVERLOADS(T)                           \
  inline T min(T a, T b) { return fmin(a, b); }         \
  inline T max(T a, T b) { return fmax(a, b); }         \
  inline T abs(T x) { return fabs(x); }                 \
  inline bool isnan(T x) { return x != x; }             \
  inline bool isinf(T x) { return __builtin_isinf(x); } \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }
EMULATOR_OVERLOADS(float)
EMULATOR_OVERLOADS(double)

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return a / b; }

// The volatile keeps the result from fusing with its neighbours, which is what these are for.
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}
inline float __fadd_rn(float a, float b) {
  const volatile float first = a, second = b;
  return first + second;
}
