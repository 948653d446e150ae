// out (16 x 16) = a (16 x 16) b (16 x 16) through cp.async, ldmatrix and mma, twice: for b as given and transposed.
#include "generated/variant.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"

struct Shared {
  Element a[16][16], b[16][16], out[16][16];
};

template <bool kSummedAxisFirst>
DEVICE void multiply(Shared& shared, float* out) {
  const int lane = lane_index();
  u32 a[4], b[4];
  load_matrices<false>(a, &shared.a[lane % 16][lane / 16 * 8]);
  const int summed = lane / 8 % 2 * 8, column = lane / 16 * 8;
  load_matrices<kSummedAxisFirst>(
      b, kSummedAxisFirst ? &shared.b[summed + lane % 8][column] : &shared.b[column + lane % 8][summed]);
  float d[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  mma<Element>(d, a, b[0], b[1]);
  mma<Element>(d + 4, a, b[2], b[3]);
  for (int i = 0; i < 8; ++i) out[(lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  u32 packed[4];
  for (int i = 0; i < 4; ++i) packed[i] = pack<Element>(d[2 * i], d[2 * i + 1]);
#if __CUDA_ARCH__ >= 900
  store_matrices(&shared.out[lane % 16][lane / 16 * 8], packed);
#else
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<u32*>(shared.out[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = packed[i];
#endif
  __syncwarp();
}

// Rows of a from `numbers[0]` on arrive as zeros. The second product is also stored rounded.
extern "C" __global__ void __launch_bounds__(kThreads, 1) warp_products(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const int lane = lane_index(), row = lane / 2, column = lane % 2 * 8;
  const Element *a = static_cast<Element*>(params.arrays[0]), *b = static_cast<Element*>(params.arrays[1]);
  float* out = static_cast<float*>(params.arrays[2]);
  cp_async(&shared.a[row][column], a + 8 * lane, row < params.numbers[0]);
  cp_async_commit();
  cp_async(&shared.b[row][column], b + 8 * lane, true);
  cp_async_commit();
  cp_async_commit();
  cp_async_wait<1>();
  __syncthreads();
  multiply<true>(shared, out);
  multiply<false>(shared, out + 256);
  for (int i = lane; i < 256; i += 32) static_cast<Element*>(params.arrays[3])[i] = shared.out[i / 16][i % 16];
}
