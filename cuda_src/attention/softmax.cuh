// The online softmax of a strip of queries.
//
// Weights are 2^(to_exponent * (score - anchor)). Any anchor gives the same quotient in the end, so it is the row's
// maximum only roughly: it moves when a score exceeds it by `headroom`, where the weight would pass 2^8. Most tiles
// then need no maximum across lanes, and no rescaling of the output.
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

  DEVICE explicit Softmax(const Attention& call)
      : to_exponent_(factors(call).to_exponent), headroom_(factors(call).headroom), far_(factors(call).far) {}

  // Moves the anchors if the scores need it. `rescale` must see the weighted sum of earlier tiles before these are
  // added.
  template <bool kFirst, int kColumns>
  DEVICE void survey(Fragment<kColumns>& scores) {
    moved_ = false;
    if (kFirst || __any_sync(kAllLanes, !(clearly_fits(scores, 0) & clearly_fits(scores, 1)))) move_anchors(scores);
  }

  // Turns surveyed scores into weights.
  template <int kColumns>
  DEVICE void exponentiate(Fragment<kColumns>& scores) {
    scores.for_each([&](Real& score, int half, int) {
      score = fast_exp2(multiply_add(score, to_exponent_, -shift_[half]));
      sum_[half] += score;
    });
  }

  template <int kColumns>
  DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    if (moved_) weighted_sum.scale_rows(correction_);
  }

  DEVICE Mass mass(int half) const {
    return {multiply_add(subtracted(anchor_[half]), to_exponent_, shift_[half]), quad_sum(sum_[half])};
  }

 private:
  // Against a limit that is not negative, floats compare as their bits do, and Hopper takes the largest of three
  // integers in one instruction. Other limits, and far ones, are left to `move_anchors`.
  template <int kColumns>
  DEVICE bool clearly_fits(const Fragment<kColumns>& scores, int half) const {
    if constexpr (!kSame<Real, float>) return false;
    const int limit = __float_as_int(anchor_[half] + headroom_);
    int top = __float_as_int(scores(half, 0));
    UNROLL
    for (int slot = 1; slot < kColumns / 4; ++slot) top = max(top, __float_as_int(scores(half, slot)));
    return (top <= limit) & (u32(limit) < __float_as_uint(far_));
  }

  // Each row decides for itself, so that its bits do not depend on its neighbours.
  template <int kColumns>
  DEVICE void move_anchors(Fragment<kColumns>& scores) {
    bool moved = false;
    Real bases[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      Real top = scores(half, 0);
      UNROLL
      for (int slot = 1; slot < kColumns / 4; ++slot) top = larger(top, scores(half, slot));
      top = quad_max(top);
      const bool moves = top > anchor_[half] + headroom_;
      const Real anchor = moves ? top : anchor_[half], shift = is_far(anchor) ? 0 : anchor * to_exponent_;
      const Real change =
          multiply_add(subtracted(anchor_[half]) - subtracted(anchor), to_exponent_, shift_[half] - shift);
      correction_[half] = moves ? fast_exp2(change) : 1;
      sum_[half] *= correction_[half];
      anchor_[half] = anchor;
      shift_[half] = shift;
      bases[half] = anchor == -infinity() ? 0 : subtracted(anchor);
      moved |= moves;
    }
    moved_ = __any_sync(kAllLanes, moved);
    if (__any_sync(kAllLanes, bases[0] != 0 || bases[1] != 0)) {
      scores.for_each([&](Real& score, int half, int) { score -= bases[half]; });
    }
  }

  // The rounding of a far anchor's shift would overflow the exponent, so it is subtracted from the scores instead.
  DEVICE bool is_far(Real anchor) const { return magnitude(anchor) >= far_; }
  DEVICE Real subtracted(Real anchor) const { return is_far(anchor) ? anchor : 0; }

  Real to_exponent_, headroom_, far_;
  Real anchor_[2] = {-infinity(), -infinity()};
  Real shift_[2] = {0, 0};
  Real sum_[2] = {0, 0};  // of this lane's weights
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
