// dsinks. A sink is a key with no value, so its gradient is the sum of -weight * delta. A block takes a head.
#include "attention/gradient.cuh"
#include "ptx/shared.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) sink_gradient(const __grid_constant__ Attention call) {
  const int head = blockIdx.x;
  const Real sink = real_at(call.sinks, head * call.sinks.head_stride);
  const i64 rows = i64(kPacked ? 1 : call.sequences) * call.q_length;
  double sum = 0;
  for (i64 row = threadIdx.x; row < rows; row += kThreads) {
    const i64 plane = row / call.q_length * call.q_heads + head;
    const auto statistics = element_at<RowStatistics>(call.statistics, plane * call.q_length + row % call.q_length);
    sum -= fast_exp2(sink * kLog2OfE - statistics.shift) * statistics.delta;
  }

  auto& sums = shared_memory<double[kThreads]>();
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int thread = 1; thread < kThreads; ++thread) sum += sums[thread];

  const Option& dsinks = call.dsinks;
  const i64 offset = head * dsinks.head_stride;
  if (dsinks.kind == kFloat16) element_at<float16>(dsinks, offset) = narrow<float16>(sum);
  if (dsinks.kind == kBfloat16) element_at<bfloat16>(dsinks, offset) = narrow<bfloat16>(sum);
  if (dsinks.kind == kFloat32) element_at<float>(dsinks, offset) = sum;
  if (dsinks.kind == kFloat64) element_at<double>(dsinks, offset) = sum;
}
