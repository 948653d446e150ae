// Merges results over disjoint keys, each weighted by its share of the softmax's denominator.
//
// A thread takes `kChunk` channels of one row: 16 bytes if all parts are alike and aligned, and otherwise one element.
// There is no shared memory and no barrier. `Element` is the type of lse.
#include "attention/kinds.cuh"

using Chunk = Vector<OutElement, kChunk>;

// A row's index along each axis.
struct Position {
  i64 indices[kRank];

  DEVICE Position(const Merge& params, u64 row) {
    UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) {
      indices[axis] = row % params.extents[axis];
      row /= params.extents[axis];
    }
    indices[0] = row;
  }

  DEVICE i64 offset_in(const Rows& rows) const {
    i64 offset = 0;
    UNROLL
    for (int axis = 0; axis < kRank; ++axis) offset += indices[axis] * rows.strides[axis];
    return offset;
  }

  DEVICE Real read(const Rows& rows, i64 channel = 0) const {
    return real_of_kind(rows.data, rows.kind, offset_in(rows) + channel * rows.channel_stride);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ Merge params) {
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= params.chunks) return;
  const Position position(params, index / params.row_chunks);
  const int channel = index % params.row_chunks * kChunk;

  Real top = -infinity();
  for (int part = 0; part < params.count; ++part) top = larger(top, position.read(params.parts[part].lse));

  // A part without keys is passed over, so that its output may hold anything.
  Real total = 0, sums[kChunk] = {};
  for (int part = 0; part < params.count; ++part) {
    const Rows& out = params.parts[part].out;
    const Real lse = position.read(params.parts[part].lse), weight = fast_exp2((lse - top) * kLog2OfE);
    if (lse == -infinity()) continue;
    const Real* first_totals = part == 0 ? static_cast<Real*>(params.first_totals) : nullptr;
    total += first_totals ? weight * first_totals[position.offset_in(params.parts[0].lse)] : weight;
    if constexpr (kChunk == 1) {
      sums[0] = multiply_add(weight, position.read(out, channel), sums[0]);
    } else {
      const Chunk chunk =
          *reinterpret_cast<const Chunk*>(static_cast<OutElement*>(out.data) + position.offset_in(out) + channel);
      UNROLL
      for (int at = 0; at < kChunk; ++at) sums[at] = multiply_add(weight, widen(chunk[at]), sums[at]);
    }
  }

  const Rows &out = params.result.out, &lse = params.result.lse;
  // A result that is the next launch's first part keeps `top` and `total` apart: a large lse would round the latter.
  Real* totals = static_cast<Real*>(params.result_totals);
  const Real normalizer = totals ? 1 : total == 0 ? 0 : 1 / total;
  Chunk chunk;
  UNROLL
  for (int at = 0; at < kChunk; ++at) chunk[at] = narrow<OutElement>(sums[at] * normalizer);
  *reinterpret_cast<Chunk*>(static_cast<OutElement*>(out.data) + position.offset_in(out) +
                            channel * out.channel_stride) = chunk;
  if (channel != 0) return;
  if (totals) totals[position.offset_in(lse)] = total;
  static_cast<Real*>(lse.data)[position.offset_in(lse)] = totals && total > 0 ? top : top + log(total);
}
