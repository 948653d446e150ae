// Arithmetic that is written once for float and double.
#pragma once

#include "generated/variant.cuh"
#include "ptx/math.cuh"

// The type that sums and the softmax are computed in.
using Real = Either<kSame<Element, double>, double, float>;

constexpr Real kLog2OfE = Real(1.4426950408889634);
constexpr Real kLogOf2 = Real(0.6931471805599453);

DEVICE Real infinity() { return __uint_as_float(0x7f800000); }

DEVICE float widen(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }

template <class T>
DEVICE T narrow(Real value) {
  if constexpr (sizeof(T) == 2) {
    return {u16(pack<T>(value, 0))};
  } else {
    return T(value);
  }
}

DEVICE double fast_exp2(double x) { return exp2(x); }
DEVICE double fast_log2(double x) { return log2(x); }
DEVICE double fast_reciprocal(double x) { return 1 / x; }

DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE double larger(double a, double b) { return fmax(a, b); }
DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE double magnitude(double x) { return fabs(x); }
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// As accurate as the elements deserve.
DEVICE float hyperbolic_tangent(float x) { return sizeof(Element) == 2 ? fast_tanh(x) : tanhf(x); }
DEVICE double hyperbolic_tangent(double x) { return tanh(x); }
