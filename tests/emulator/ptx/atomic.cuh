#pragma once

#include "ptx/types.cuh"

constexpr bool kHasVectorAtomics = __CUDA_ARCH__ >= 900;

DEVICE void atomic_add(float* global, float value) {
  emulator::check_global("atomic_add", global, 4, 4, true);
  *global += value;
}

DEVICE void atomic_add(float* global, float a, float b, float c, float d) {
  emulator::check_global("atomic_add", global, 16, 16, true);
  global[0] += a;
  global[1] += b;
  global[2] += c;
  global[3] += d;
}
