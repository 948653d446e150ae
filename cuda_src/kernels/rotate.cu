// Writes the rotated queries to `call.rotated_q`, for the forward kernels, which load them as they are.
//
// A thread takes 16 bytes of a row. There is no shared memory and no barrier.
#include "attention/rotary.cuh"
#include "attention/tokens.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ Attention call) {
  TokenChunk own;
  if (!own.locate(call, kHeadSize / kChunk) || own.chunk * kChunk >= call.q.channels) return;
  const Rotation rotation(call, own.sequence, own.row, own.sequence.offset + own.row);
  Vector<Element, kChunk> rotated;
  UNROLL
  for (int at = 0; at < kChunk; ++at)
    rotated[at] = narrow<Element>(rotation.at(own.row_in(call.q), own.chunk * kChunk + at));
  reinterpret_cast<decltype(rotated)*>(own.row_in(call.rotated_q))[own.chunk] = rotated;
}
