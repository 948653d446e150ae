// The online softmax of a strip of queries.
//
// Weights are 2^(to_exponent * (score - anchor)). Any anchor gives the same quotient in the end, so it is the row's
// maximum only roughly: it moves when weights grow too large. Most tiles then need no maximum across lanes, and no
// rescaling of the output. `survey` tells that from the largest score, and allows weights up to 2^8. `venture` tells it
// from the sum of the weights, which is needed anyway.
#pragma once

#include "attention/arrays.cuh"
#include "tile/fragment.cuh"

class Softmax {
 public:
  struct Total {
    Real normalizer;  // turns the weighted sum of values into the output
    Real lse;
  };

  // The sum of the weights, as sum * 2^exponent. Unlike lse, it stays exact when the scores are large.
  struct Mass {
    Real exponent, sum;

    DEVICE Total total() const {
      if (sum == 0) return {0, -infinity()};
      return {fast_reciprocal(sum), (exponent + fast_log2(sum)) * kLogOf2};
    }
  };

  DEVICE explicit Softmax(const Attention& call) : to_exponent_{factors(call).to_exponent, factors(call).to_exponent} {}

  // Takes on factors that the scores lack, which are not negative. The addition keeps a hidden score's exponent from
  // being NaN, and ALiBi's slopes from overflowing.
  DEVICE void absorb(const Real (&scales)[2]) {
    UNROLL
    for (int half = 0; half < 2; ++half) to_exponent_[half] = to_exponent_[half] * scales[half] + 1e-20f;
  }

  DEVICE const auto& to_exponent() const { return to_exponent_; }

  // Moves the anchors if the scores need it. The weighted sum of earlier tiles must be rescaled before these are added.
  // If it is given, that is done here, which saves the usual tile a branch, and `rescale` must not follow.
  template <bool kFirst, int kColumns, class... WeightedSum>
  DEVICE void survey(Fragment<kColumns>& scores, WeightedSum&... weighted_sum) {
    auto outgrows = [&](Real top, int half) {
      return exponent_of(top - subtracted(anchor_[half], half), half) > kLargestExponent;
    };
    moved_ = false;
    if (kFirst || __any_sync(kAllLanes, !(clearly_fits(scores, 0) & clearly_fits(scores, 1)))) {
      move_anchors(scores, outgrows);
      (rescale(weighted_sum), ...);
    }
  }

  // Turns surveyed scores into weights.
  template <int kColumns>
  DEVICE void exponentiate(Fragment<kColumns>& scores) {
    scores.for_each([&](Real& score, int half, int) {
      score = weight_of(score, half);
      sum_[half] += score;
    });
  }

  // Does the work of `survey`, `exponentiate` and `rescale` for a tile after the first, and hands the weights to `use`.
  // If they prove too large, it does so a second time. After `kEarly` columns it calls `wait(sums)`, and until then
  // neither uses the weights nor touches the weighted sum.
  template <int kEarly, int kColumns, int kChannels, class Wait, class Use>
  DEVICE void venture(Fragment<kColumns>& scores, Fragment<kChannels>& weighted_sum, Wait wait, Use use) {
    static_assert(kEarly % 8 == 0 && kEarly < kColumns);
    Real sums[2] = {0, 0};
    auto attempt = [&](bool is_first) {
      Fragment<kColumns> weights = scores;
      weights.for_each([&](Real& weight, int half, int slot) {
        if (is_first && slot == kEarly / 4 && half == 0) wait(sums);
        weight = weight_of(weight, half);
        sums[half] = slot == 0 ? weight : sums[half] + weight;
      });
      use(weights);
    };
    auto fits = [&](int half) { return sums[half] <= limit_[half]; };
    attempt(true);
    if (__builtin_expect(!__all_sync(kAllLanes, fits(0) & fits(1)), false)) {
      const Real is_over[2] = {quad_max(!fits(0)), quad_max(!fits(1))};
      move_anchors(scores, [&](Real top, int half) { return is_over[half] && top > anchor_[half]; });
      weighted_sum.scale_rows(correction_);
      attempt(false);
    }
    sum_[0] += sums[0], sum_[1] += sums[1];
  }

  template <int kColumns>
  DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    if (moved_) weighted_sum.scale_rows(correction_);
  }

  DEVICE Mass mass(int half) const {
    return {multiply_add(subtracted(anchor_[half], half), to_exponent_[half], shift_[half]), quad_sum(sum_[half])};
  }

 private:
  static constexpr Real kLargestExponent = 8, kLargestSum = 1024;
  static constexpr Real kFar = 4096;  // in the exponent

  DEVICE Real exponent_of(Real score, int half) const { return multiply_add(score, to_exponent_[half], -shift_[half]); }
  DEVICE Real weight_of(Real score, int half) const { return fast_exp2(exponent_of(score, half)); }

  // From zero up, floats compare as their bits do, and Hopper takes the largest of three integers in one instruction.
  // Rows in which zero does not fit, and far ones, are left to `move_anchors`.
  template <int kColumns>
  DEVICE bool clearly_fits(const Fragment<kColumns>& scores, int half) const {
    if constexpr (!kSame<Real, float>) return false;
    int top = 0;
    UNROLL
    for (int slot = 0; slot < kColumns / 4; ++slot) top = max(top, __float_as_int(scores(half, slot)));
    return (exponent_of(__uint_as_float(top), half) <= kLargestExponent) & !is_far(anchor_[half], half);
  }

  // Each row decides for itself, by `outgrows(top, half)`, so that its bits do not depend on its neighbours.
  template <int kColumns, class Outgrows>
  DEVICE void move_anchors(Fragment<kColumns>& scores, Outgrows outgrows) {
    bool moved = false;
    Real bases[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      Real top = scores(half, 0);
      UNROLL
      for (int slot = 1; slot < kColumns / 4; ++slot) top = larger(top, scores(half, slot));
      top = quad_max(top);
      const bool moves = outgrows(top, half);
      const Real anchor = moves ? top : anchor_[half], shift = is_far(anchor, half) ? 0 : anchor * to_exponent_[half];
      const Real change = multiply_add(subtracted(anchor_[half], half) - subtracted(anchor, half), to_exponent_[half],
                                       shift_[half] - shift);
      correction_[half] = moves ? fast_exp2(change) : 1;
      sum_[half] *= correction_[half];
      anchor_[half] = anchor;
      shift_[half] = shift;
      limit_[half] = is_far(anchor, half) ? -1 : kLargestSum;
      bases[half] = anchor == -infinity() ? 0 : subtracted(anchor, half);
      moved |= moves;
    }
    moved_ = __any_sync(kAllLanes, moved);
    if (__any_sync(kAllLanes, bases[0] != 0 || bases[1] != 0)) {
      scores.for_each([&](Real& score, int half, int) { score -= bases[half]; });
    }
  }

  // The rounding of a far anchor's shift would overflow the exponent, so it is subtracted from the scores instead.
  DEVICE bool is_far(Real anchor, int half) const { return magnitude(anchor * to_exponent_[half]) >= kFar; }
  DEVICE Real subtracted(Real anchor, int half) const { return is_far(anchor, half) ? anchor : 0; }

  Real to_exponent_[2];
  Real anchor_[2] = {-infinity(), -infinity()};
  Real shift_[2] = {0, 0};
  Real sum_[2] = {0, 0};      // of this lane's weights
  Real limit_[2] = {-1, -1};  // of a lane's sum over one tile; no sum fits a far anchor, or none
  Real correction_[2];
  bool moved_;
};

// A sink is one more term of the denominator, with no value.
DEVICE Softmax::Total with_sink(Softmax::Total total, Real sink) {
  if (total.lse == -infinity()) return {0, sink};
  const Real ratio = fast_exp2(-magnitude(total.lse - sink) * kLog2OfE);
  const Real share = (total.lse >= sink ? 1 : ratio) * fast_reciprocal(1 + ratio);
  return {total.normalizer * share, larger(total.lse, sink) + fast_log2(1 + ratio) * kLogOf2};
}
