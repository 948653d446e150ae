// Widens the low half of each word of the first array into the second.
#include "generated/variant.cuh"
#include "ptx/fp8.cuh"

extern "C" __global__ void widen_fp8(const __grid_constant__ Params params) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  static_cast<u32*>(params.arrays[1])[index] = widen_e4m3_pair(static_cast<const u32*>(params.arrays[0])[index]);
}
