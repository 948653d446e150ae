// Adds up dk or dv when the query heads of a KV head were shared out among blocks. A thread takes 16 bytes.
#include "tile/real.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) add_shares(const __grid_constant__ Shares params) {
  constexpr int kChunk = 16 / sizeof(Element);
  using Chunk = Vector<Element, kChunk>;
  const Tensor& total = params.total;
  const u32 index = blockIdx.x * kThreads + threadIdx.x, chunks = total.channels / kChunk;
  if (index >= params.chunks) return;
  const u32 chunk = index % chunks, head = index / chunks % params.heads, token = index / chunks / params.heads;

  const Chunk* shares = static_cast<const Chunk*>(params.shares) + u64(index - chunk) * params.count + chunk;
  Real sums[kChunk] = {};
  for (int share = 0; share < params.count; ++share) {
    const Chunk values = shares[share * chunks];
    UNROLL
    for (int channel = 0; channel < kChunk; ++channel) sums[channel] += widen(values[channel]);
  }
  Chunk result;
  UNROLL
  for (int channel = 0; channel < kChunk; ++channel) result[channel] = narrow<Element>(sums[channel]);
  const i64 offset =
      token / params.rows * total.batch_stride + token % params.rows * total.row_stride + head * total.head_stride;
  reinterpret_cast<Chunk*>(static_cast<Element*>(total.data) + offset)[chunk] = result;
}
