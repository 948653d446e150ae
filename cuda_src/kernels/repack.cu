// Copies between an array that the attention kernels cannot reach in place and a compact one, whose rows are padded
// with zeros to a multiple of 16 bytes. A thread takes 16 bytes of the compact one.
#include "tile/strided.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) repack(const __grid_constant__ Repack params) {
  constexpr int kChunk = 16 / sizeof(Word);
  const u64 chunk = u64(blockIdx.x) * kThreads + threadIdx.x, chunks_in_row = ceil_div(params.channels, kChunk);
  if (chunk >= params.chunks) return;
  const int first = chunk % chunks_in_row * kChunk;
  Word* row = static_cast<Word*>(params.strided) + offset_in(params.rows, chunk / chunks_in_row);
  auto& compact = static_cast<Vector<Word, kChunk>*>(params.compact)[chunk];

  Vector<Word, kChunk> words = {};
  if (!params.to_compact) words = compact;
  UNROLL
  for (int index = 0; index < kChunk; ++index) {
    if (first + index >= params.channels) continue;
    Word& word = row[(first + index) * params.channel_stride];
    if (params.to_compact) {
      words[index] = word;
    } else {
      word = words[index];
    }
  }
  if (params.to_compact) compact = words;
}
