// Conversions, special functions, shuffles, votes and atomics. `numbers[0]` chooses the part.
#include "generated/variant.cuh"
#include "ptx/atomic.cuh"
#include "ptx/math.cuh"

__device__ u32 tickets[1];

// Each value of `results` goes to its own row of `out`.
template <class T, int kCount>
DEVICE void store(void* out, const T (&results)[kCount]) {
  for (int i = 0; i < kCount; ++i)
    static_cast<T*>(out)[(i * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] = results[i];
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) scalars(const __grid_constant__ Params params) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, part = params.numbers[0];
  const u32 bits = __ldg(static_cast<const u32*>(params.arrays[0]) + index);
  const float x = __uint_as_float(bits);
  if (part == 0) {
    store<u32>(params.arrays[1],
               {pack<float16>(x, -x), pack<bfloat16>(x, -x), __float_as_uint(widen(float16{u16(bits)}))});
  } else if (part == 1) {
    store<float>(params.arrays[1], {fast_exp2(x), fast_log2(x), fast_reciprocal(x), fast_tanh(x)});
  } else if (part == 2) {
    const u32 neighbour = __shfl_xor_sync(kAllLanes, bits, 5), chosen = __shfl_sync(kAllLanes, bits, bits % 32);
    const u32 wide = __shfl_xor_sync(kAllLanes, u64(bits) << 32, 16) >> 32;
    const u32 odd = __ballot_sync(kAllLanes, bits & 1);
    const u32 any = __any_sync(kAllLanes, index == 40) != 0, all = __all_sync(kAllLanes, index != 40) != 0;
    const u32 block_any = __syncthreads_or(index == 40) != 0, block_all = __syncthreads_and(index != 40) != 0;
    store<u32>(params.arrays[1], {neighbour, chosen, wide, odd, any, all, block_any, block_all, u32(warp_index())});
  } else if (part == 3) {
    store<u32>(params.arrays[1], {u32(__ffs(bits)), u32(__clz(bits)), u32(__popc(bits)), __umulhi(bits, 0x9e3779b9)});
  } else {
    store<u32>(params.arrays[1], {atomicInc(tickets, gridDim.x * blockDim.x - 1)});
    atomic_add(static_cast<float*>(params.arrays[2]), x, 2 * x, 3 * x, 4 * x);
    atomicAdd(static_cast<double*>(params.arrays[3]), double(x));
  }
}
