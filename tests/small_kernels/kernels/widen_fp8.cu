// Widens both halves of each word of the first array into the second.
#include "generated/variant.cuh"
#include "ptx/fp8.cuh"

extern "C" __global__ void widen_fp8(const __grid_constant__ Params params) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const u32 four = static_cast<const u32*>(params.arrays[0])[index];
  static_cast<Vector<u32, 2>*>(params.arrays[1])[index] = {{widen_e4m3_pair<0>(four), widen_e4m3_pair<1>(four)}};
}
