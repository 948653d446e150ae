// What turns q.k into a score, beside its derivative: scale, softcap, bias and ALiBi.
//
// The softmax multiplies by `factors(call).to_exponent` in any case. Unless something is added, that one factor also
// carries the scale, or the cap, and the scores here are left without it.
#pragma once

#include "attention/sequence.cuh"

constexpr bool kChangesScores = kHasSoftcap || kScalesFirst;

struct Score {
  Real value;
  Real derivative;  // with respect to scale * q.k
};

template <bool kKeyRows>
class ScoreChange {
 public:
  DEVICE ScoreChange(const Attention& call, const Strip& strip) : call_(call) {
    const Sequence& sequence = strip.sequence;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (kHasAlibi && sequence.index >= 0) {
        slopes_[half] =
            real_at(call.alibi_slopes, offset_in(call.alibi_slopes, call, sequence.index, strip.heads[half]));
      }
      own_columns_[half] = strip.rows[half] + (kKeyRows ? -sequence.offset : sequence.offset);
    }
  }

  // Takes on factors that the products lack, if `kChangesScores`.
  DEVICE void absorb(const Real (&scales)[2]) { lacking_[0] = scales[0], lacking_[1] = scales[1]; }

  DEVICE Score operator()(Real product, BiasElement bias, int first_column, int half, int slot) const {
    Score score = {kScalesFirst ? product * lacking_[half] : product, 1};
    if constexpr (kHasSoftcap) {
      score.value = hyperbolic_tangent(score.value * inside_cap(half));
      score.derivative = 1 - score.value * score.value;
    }
    if constexpr (kScalesFirst) score.value *= factors(call_).before_adding;
    if constexpr (kHasAlibi) {
      const Real to_first_slot = Real(i64(own_columns_[half]) - first_column - column_of(0));
      score.value -= slopes_[half] * magnitude(to_first_slot - Real(slot / 2 * 8 + slot % 2));
    }
    if constexpr (kHasBias) {
      score.value = widen(bias) <= kHidingBias ? -infinity() : score.value + Real(widen(bias));
    }
    return score;
  }

 private:
  static constexpr float kHidingBias = kSame<BiasElement, float16> ? -65504.f : -1e8f;

  // What is lacking can join the cap's own factor, unless an extreme cap has made that one tiny. The two together must
  // stay finite, or a product of 0 would become NaN.
  DEVICE Real inside_cap(int half) const {
    const Real own = factors(call_).inside_cap;
    return kScalesFirst || !kIsQuantized ? own : clamp<Real>(own * lacking_[half], -3e38f, 3e38f);
  }

  const Attention& call_;

  Real lacking_[2] = {1, 1};
  Real slopes_[2] = {0, 0};
  int own_columns_[2];  // where ALiBi's distance is 0
};
