// All that the forward pass does to a strip of 16 queries between and after its matrix products.
#pragma once

#include "attention/scoring.cuh"
#include "attention/softmax.cuh"

// Adds the sink, and returns the factor that turns the row's weighted sum into its output.
DEVICE Real conclude_row(const Attention& call, int batch, int head, int row, Softmax::Total total, bool writes_lse) {
  if (given(call.sinks)) total = with_sink(total, real_at(call.sinks, head * call.sinks.head_stride));
  if (given(call.lse) && writes_lse)
    element_at<Real>(call.lse, offset_in(call.lse, call, batch, head, row)) = total.lse;
  return total.normalizer;
}

class ForwardStrip : public Scoring<false> {
 public:
  DEVICE ForwardStrip(const Attention& call, const Strip& strip)
      : Scoring(call, strip), strip_(strip), softmax_(call) {}

  // Takes on a factor that the products of each row lack. Mostly it joins one that they meet anyway.
  DEVICE void absorb(const Real (&scales)[2]) {
    if constexpr (kChangesScores) return change_.absorb(scales);
    softmax_.absorb(scales);
    change_.adapt_slopes(softmax_.to_exponent());
  }

  // Turns q.k into the weights of the values. `kFirst` only saves time.
  template <bool kFirst = false, int kColumns, class Where>
  DEVICE void weigh(Fragment<kColumns>& scores, const Where& step) {
    score(scores, look_up<kColumns>(step));
    survey<kFirst>(scores);
    exponentiate(scores, step);
  }

  // The three parts of `weigh`. The first two have all its branches, and `survey` can also `rescale`. The first
  // `kChanged` slots have been through `change`.
  template <int kChanged = 0, int kColumns, class... Common>
  DEVICE void score(Fragment<kColumns>& products, const Lookups<kColumns>& found, Common... common) const {
    change(products, found, {kChanged, kColumns / 4});
    mask_.apply(products, found.step, common...);
  }

  template <bool kFirst = false, int kColumns, class... WeightedSum>
  DEVICE void survey(Fragment<kColumns>& scores, WeightedSum&... weighted_sum) {
    softmax_.survey<kFirst>(scores, weighted_sum...);
  }

  template <int kColumns, class Where>
  DEVICE void exponentiate(Fragment<kColumns>& scores, const Where& step) {
    const auto kept = look_up<kColumns>(step).kept;
    softmax_.exponentiate(scores);
    scores.for_each([&](Real& weight, int half, int slot) {
      if (!kept(half, slot)) weight = 0;
    });
  }

  // The part of `score` that has no branch, for some slots.
  template <int kColumns>
  DEVICE void change(Fragment<kColumns>& products, const Lookups<kColumns>& found, Interval slots) const {
    products.for_each([&](Real& product, int half, int slot) {
      if (slots.holds(slot)) product = score_of(product, found, half, slot).value;
    });
  }

  // Makes `score` faster; see attention/mask.cuh.
  DEVICE Interval common_keys() const { return mask_.common(); }

  // A faster way to go on from `score`, for a kernel that has room for the weights beside the scores. It rescales too,
  // but knows no dropout. See attention/softmax.cuh.
  template <int kEarly, int kColumns, int kChannels, class Wait, class Use>
  DEVICE void venture(Fragment<kColumns>& scores, Fragment<kChannels>& weighted_sum, Wait wait, Use use) {
    softmax_.venture<kEarly>(scores, weighted_sum, wait, use);
  }

  // Brings the weighted sum so far to the scale of the latest weights.
  template <int kColumns>
  DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    softmax_.rescale(weighted_sum);
  }

  // Writes lse, and finds what `store` needs. It may run while the last product does.
  DEVICE void conclude(Real value_scale = 1) {
    const Side& queries = strip_.sequence.queries;
    const Softmax::Total totals[2] = {mass(0).total(), mass(1).total()};  // together, so that their latencies overlap
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = strip_.rows[half];
      const Softmax::Total total = query < queries.length ? totals[half] : Softmax::Total{0, -infinity()};
      const Real normalizer = conclude_row(call_, strip_.sequence.batch(), strip_.heads[half], queries.begin + query,
                                           total, lane_index() % 4 == 0 && u32(query) < u32(queries.rows));
      normalizers_[half] = normalizer * value_scale * (kHasDropout ? factors(call_).keep_scale : 1);
    }
  }

  // For a kernel that concludes by itself, because other warps have other keys of these rows.
  DEVICE Softmax::Mass mass(int half) const { return softmax_.mass(half); }

  template <int kColumns>
  DEVICE void normalize(Fragment<kColumns>& weighted_sum) const {
    weighted_sum.scale_rows(normalizers_);
  }

  template <int kColumns>
  DEVICE void store(Fragment<kColumns>& weighted_sum, int first_channel = 0) const {
    normalize(weighted_sum);
    store_strip<false>(call_.out, strip_, weighted_sum, first_channel);
  }

 private:
  Strip strip_;
  Softmax softmax_;
  Real normalizers_[2];
};
