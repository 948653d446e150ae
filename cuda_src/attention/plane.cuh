// One head's matrix of `mask` or `bias`, read in the layout of a fragment.
#pragma once

#include "attention/sequence.cuh"

// Rows and columns past the lengths repeat the last that counts, so nothing beyond it is read.
DEVICE int nearest_within(int index, int length) { return max(min(index, length - 1), 0); }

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

 private:
  const T* rows_[2];
  i64 column_stride_;
  int last_column_;
};
