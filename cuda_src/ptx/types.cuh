// The vocabulary of every other header. No toolkit header is included anywhere.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Storage only: ptx/math.cuh converts them.
struct float16 {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};
using float32 = float;
using float64 = double;

// Values that move as one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
  DEVICE T& operator[](int index) { return values[index]; }
  DEVICE const T& operator[](int index) const { return values[index]; }
};

// The driver's description of an array for the tensor memory accelerator.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = B;
};
template <class A, class B>
struct Choice<true, A, B> {
  using Type = A;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

constexpr u32 kAllLanes = 0xffffffff;

template <class T>
DEVICE constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
DEVICE constexpr T clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

DEVICE int lane_index() { return threadIdx.x % 32; }

// The sum over this lane and those before it.
template <class T>
DEVICE T running_sum(T value) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// The shuffle tells the compiler that the warp agrees, so that what follows from it stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, int(threadIdx.x / 32), 0); }
