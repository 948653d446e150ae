// A member of a shared-memory layout that only some variants have.
#pragma once

#include "ptx/types.cuh"

// An absent one takes 16 bytes, so it should not stand before a member that is aligned to many.
template <bool kPresent, class T>
struct Maybe {
  Either<kPresent, T, Vector<u8, 16>> storage;

  DEVICE T& operator*() { return reinterpret_cast<T&>(storage); }
  DEVICE auto& operator[](int index) { return (**this)[index]; }
};
