// The options that act on the scores of a strip, in either pass.
#pragma once

#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/score.cuh"

template <bool kKeyRows>
class Scoring {
 public:
  // What a step needs that does not depend on its scores. A kernel with registers to spare can look it up while it
  // waits for them, and pass it wherever a `Step` is taken.
  template <int kColumns>
  struct Lookups {
    Step step;
    PlaneValues<kKeyRows, BiasElement, kColumns> bias;
    KeptWeights<kKeyRows, kColumns> kept;
    Real distances[2];
  };

  DEVICE Scoring(const Attention& call, const Strip& strip)
      : call_(call), bias_(call, call.bias, strip), change_(call, strip), mask_(call, strip), dropout_(call, strip) {}

  template <int kColumns>
  DEVICE Lookups<kColumns> look_up(Step step) const {
    Lookups<kColumns> found = {step, {}, dropout_.template draw<kColumns>(step.first_column)};
    UNROLL
    for (int half = 0; half < 2; ++half) found.distances[half] = change_.distance(step.first_column, half);
    if constexpr (kHasBias) found.bias = bias_.template read<kColumns>(step.first_column);
    return found;
  }

  template <int kColumns>
  DEVICE Lookups<kColumns> look_up(const Lookups<kColumns>& found) const {
    return found;
  }

 protected:
  template <int kColumns>
  DEVICE Score score_of(Real product, const Lookups<kColumns>& found, int half, int slot) const {
    return change_(product, found.bias(half, slot), found.distances, half, slot);
  }

  const Attention& call_;
  Plane<kKeyRows, BiasElement> bias_;
  ScoreChange<kKeyRows> change_;
  Mask<kKeyRows> mask_;
  Dropout<kKeyRows> dropout_;
};
