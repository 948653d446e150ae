// What turns q.k into a score, beside its derivative: scale, softcap, bias and ALiBi.
//
// The softmax multiplies by `factors(call).to_exponent` in any case. Unless there is a bias, that one factor also
// carries the scale, or the cap. The scores here are left without it, and ALiBi's slopes are divided by it.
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
  DEVICE ScoreChange(const Attention& call, const Strip& strip) : call_(call), is_one_run_(strip.is_one_run) {
    const Sequence& sequence = strip.sequence;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (kHasAlibi && sequence.index >= 0) {
        const i64 offset = offset_in(call.alibi_slopes, call, sequence.index, strip.heads[half]);
        slopes_[half] = bounded(real_at(call.alibi_slopes, offset) * factors(call).for_slopes);
      }
      own_columns_[half] = strip.rows[half] + (kKeyRows ? -sequence.offset : sequence.offset) - column_of(0);
    }
  }

  // Takes on factors that the products lack, if `kChangesScores`.
  DEVICE void absorb(const Real (&scales)[2]) {
    UNROLL
    for (int half = 0; half < 2; ++half) first_factors_[half] = bounded(first_factor() * scales[half]);
  }

  // For a softmax that multiplies each row by its own `to_exponent`, instead of the call's.
  DEVICE void adapt_slopes(const Real (&to_exponent)[2]) {
    UNROLL
    for (int half = 0; half < 2; ++half)
      slopes_[half] = bounded(slopes_[half] * factors(call_).to_exponent * fast_reciprocal(to_exponent[half]));
  }

  // ALiBi's signed distance to this lane's first slot in a step. It can wrap only for one past every length.
  DEVICE Real distance(int first_column, int half) const {
    return kHasAlibi ? Real(int(own_columns_[half] - u32(first_column))) : 0;
  }

  DEVICE Score operator()(Real product, BiasElement bias, const Real (&distances)[2], int half, int slot) const {
    Score score = {kChangesScores ? product * first_factors_[half] : product, 1};
    if constexpr (kHasSoftcap) {
      score.value = hyperbolic_tangent(kHasExtremeCap ? score.value * factors(call_).inside_cap : score.value);
      score.derivative = 1 - score.value * score.value;
      if constexpr (kScalesFirst) score.value *= factors(call_).before_adding;
    }
    if constexpr (kHasAlibi) score.value -= slopes_[half] * magnitude(distance_to(distances, half, slot));
    if constexpr (kHasBias) {
      score.value = widen(bias) <= kHidingBias ? -infinity() : score.value + Real(widen(bias));
    }
    return score;
  }

 private:
  static constexpr float kHidingBias = kSame<BiasElement, float16> ? -65504.f : -1e8f;

  // An infinite factor would make NaN of a product or a distance of 0.
  static DEVICE Real bounded(Real factor) { return kSame<Real, float> ? clamp<Real>(factor, -3e38f, 3e38f) : factor; }

  // What the products meet first: the scale, divided by the cap unless that is extreme.
  DEVICE Real first_factor() const {
    if constexpr (kHasSoftcap) return kHasExtremeCap ? factors(call_).scale : factors(call_).inside_cap;
    return kScalesFirst ? factors(call_).before_adding : 1;
  }

  // Eight rows down, the same distances lie eight columns on, so that one subtraction serves two scores.
  DEVICE Real distance_to(const Real (&distances)[2], int half, int slot) const {
    const int column = slot / 2 * 8 + slot % 2;
    return is_one_run_ ? distances[0] - Real(column - 8 * half) : distances[half] - Real(column);
  }

  const Attention& call_;
  bool is_one_run_;
  Real first_factors_[2] = {first_factor(), first_factor()};
  Real slopes_[2] = {0, 0};
  int own_columns_[2];  // where ALiBi's distance is 0, less this lane's first column
};
