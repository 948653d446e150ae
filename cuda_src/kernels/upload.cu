// Brings a small host array to the device inside the parameters, which unlike a copy never waits and can be captured.
#include "generated/variant.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) upload(const __grid_constant__ Upload params) {
  for (int index = threadIdx.x; index < params.count; index += kThreads) {
    static_cast<u64*>(params.destination)[params.first + index] = params.words[index];
  }
}
