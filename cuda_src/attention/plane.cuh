// One head's matrix of `mask` or `bias`, read in the layout of a fragment.
#pragma once

#include "attention/sequence.cuh"

// Rows and columns past the lengths repeat the last that counts, so nothing beyond it is read.
DEVICE int nearest_within(int index, int length) { return max(min(index, length - 1), 0); }

// A lane's values of a step. Adjacent 16-bit keys come in one load, and stay in one register until they are used.
template <bool kKeyRows, class T, int kColumns>
struct PlaneValues {
  static constexpr bool kInPairs = !kKeyRows && sizeof(T) == 2;

  Either<kInPairs, u32[2][kColumns / 8], T[2][kColumns / 4]> values;

  DEVICE T operator()(int half, int slot) const {
    if constexpr (kInPairs) {
      return {u16(values[half][slot / 2] >> slot % 2 * 16)};
    } else {
      return values[half][slot];
    }
  }
};

template <bool kKeyRows, class T>
class Plane {
 public:
  DEVICE Plane(const Attention& call, const Option& option, const Strip& strip)
      : column_stride_(kKeyRows ? option.query_stride : option.key_stride),
        last_column_(max(strip.sequence.column_side<kKeyRows>().length - 1, 0)) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const T* origin = &element_at<T>(option, offset_in(option, call, strip.sequence.index, strip.heads[half]));
      const int row = nearest_within(strip.rows[half], strip.sequence.row_side<kKeyRows>().length);
      rows_[half] = origin + row * (kKeyRows ? option.key_stride : option.query_stride);
    }
  }

  DEVICE T operator()(int first_column, int half, int slot) const {
    return rows_[half][min(first_column + column_of(slot), last_column_) * column_stride_];
  }

  template <int kColumns>
  DEVICE PlaneValues<kKeyRows, T, kColumns> read(int first_column) const {
    PlaneValues<kKeyRows, T, kColumns> result;
    if constexpr (decltype(result)::kInPairs) {
      const bool aligned = (reinterpret_cast<u64>(rows_[0]) | reinterpret_cast<u64>(rows_[1])) % 4 == 0;
      if (__all_sync(kAllLanes, aligned && column_stride_ == 1 && first_column + kColumns - 1 <= last_column_)) {
        UNROLL
        for (int pair = 0; pair < kColumns / 4; ++pair) {
          result.values[pair % 2][pair / 2] =
              reinterpret_cast<const u32*>(rows_[pair % 2] + first_column + column_of(0))[pair / 2 * 4];
        }
      } else {
        UNROLL
        for (int pair = 0; pair < kColumns / 4; ++pair) {
          auto bits = [&](int odd) { return u32((*this)(first_column, pair % 2, pair / 2 * 2 + odd).bits); };
          result.values[pair % 2][pair / 2] = bits(0) | bits(1) << 16;
        }
      }
    } else {
      UNROLL
      for (int index = 0; index < kColumns / 2; ++index)
        result.values[index % 2][index / 2] = (*this)(first_column, index % 2, index / 2);
    }
    return result;
  }

 private:
  const T* rows_[2];
  i64 column_stride_;
  int last_column_;
};
