// All that the backward pass does to a strip of 16 keys or queries between and after its matrix products.
//
//   weights  = exp(scores - lse)                dv = dropout(weights)^T dout
//   dweights = dropout(dout v^T)                dk = scale dscores^T q
//   dscores  = weights (dweights - delta)       dq = scale dscores k
#pragma once

#include "attention/scoring.cuh"

// What attention/statistics.cuh leaves for each query.
struct alignas(2 * sizeof(Real)) RowStatistics {
  Real shift;  // lse in base 2; infinite for a row that sees nothing, so that its weights are 0
  Real delta;  // dout . out - dlse
};

DEVICE RowStatistics* statistics_of(const Attention& call, const Tile& tile) {
  const u32 plane = tile.sequence.batch() * call.q_heads + tile.head;
  return &element_at<RowStatistics>(call.statistics, plane * call.q_length + tile.sequence.queries.begin);
}

DEVICE RowStatistics read_statistics(const Attention& call, const Tile& tile, int query) {
  return u32(query) < u32(tile.sequence.queries.length) ? statistics_of(call, tile)[query]
                                                        : RowStatistics{infinity(), 0};
}

// The strip's head is a query head. The gradients are those of scale * q.k, or with `kOfBias` those of the bias.
template <bool kKeyRows, bool kOfBias = false>
class BackwardStrip : public Scoring<kKeyRows> {
 public:
  DEVICE BackwardStrip(const Attention& call, const Tile& strip) : Scoring<kKeyRows>(call, strip) {}

  // Returns the weights for dv, and turns q.k into the `slopes` that `differentiate` needs: how much a score's
  // gradient changes with its weight's. `shift(half, slot)` is the query's.
  template <int kColumns, class Shift>
  DEVICE Fragment<kColumns> weigh(Fragment<kColumns>& products, Step step, Shift shift) const {
    hide(products, step);
    return exponentiate(products, step, shift);
  }

  // The two parts of `weigh`. The first has all its branches.
  template <int kColumns>
  DEVICE void hide(Fragment<kColumns>& products, Step step) const {
    this->mask_.apply(products, step);
  }

  template <int kColumns, class Shift>
  DEVICE Fragment<kColumns> exponentiate(Fragment<kColumns>& products, Step step, Shift shift) const {
    const auto found = this->template look_up<kColumns>(step);
    Fragment<kColumns> weights;
    products.for_each([&](Real& product, int half, int slot) {
      Score score = this->score_of(product, found, half, slot);
      if (kChangesScores && product == -infinity()) score = {product, 0};
      const Real weight = fast_exp2(multiply_add(score.value, factors(this->call_).to_exponent, -shift(half, slot)));
      product = kHasSoftcap && !kOfBias ? weight * score.derivative : weight;
      weights(half, slot) = found.kept(half, slot) ? weight : 0;
    });
    return weights;
  }

  // Turns dout.v into the gradients of the scores.
  template <int kColumns, class Delta>
  DEVICE void differentiate(Fragment<kColumns>& gradients, const Fragment<kColumns>& slopes, Step step,
                            Delta delta) const {
    const auto kept = this->template look_up<kColumns>(step).kept;
    const Real keep_scale = kHasDropout ? factors(this->call_).keep_scale : 1;
    gradients.for_each([&](Real& gradient, int half, int slot) {
      gradient = slopes(half, slot) * ((kept(half, slot) ? gradient : 0) * keep_scale - delta(half, slot));
    });
  }
};

// Turns the sum of dscores^T q into dk, or that of dscores k into dq.
template <int kColumns>
DEVICE void finish_gradient(const Attention& call, Fragment<kColumns>& sum) {
  sum.scale_rows({factors(call).scale, factors(call).scale});
}

template <int kColumns>
DEVICE void finish_dv(const Attention& call, Fragment<kColumns>& sum) {
  if constexpr (kHasDropout) sum.scale_rows({factors(call).keep_scale, factors(call).keep_scale});
}

template <bool kKeyRows, int kColumns>
DEVICE void store_gradient(const Attention& call, const Tile& strip, Fragment<kColumns>& sum, int first_channel = 0) {
  finish_gradient(call, sum);
  store_strip<kKeyRows>(kKeyRows ? call.dk : call.dq, strip, sum, first_channel);
}

template <int kColumns>
DEVICE void store_dv(const Attention& call, const Tile& strip, Fragment<kColumns>& sum, int first_channel = 0) {
  finish_dv(call, sum);
  store_strip<true>(call.dv, strip, sum, first_channel);
}

// The query heads whose scores a tile takes part in: its own, or its share of those that read its keys.
template <bool kKeyRows>
DEVICE Interval query_heads_of(const Attention& call, const Tile& tile) {
  if constexpr (!kKeyRows) return {tile.head, tile.head + 1};
  const int before = tile.head * call.heads_per_kv_head;
  return {divided(before, call.by_shares), divided(before + call.heads_per_kv_head, call.by_shares)};
}

// The head in which a tile's own rows are read.
template <bool kKeyRows>
DEVICE int own_head_of(const Attention& call, const Tile& tile) {
  return kKeyRows ? kv_head_of(call, query_heads_of<true>(call, tile).start) : tile.head;
}
