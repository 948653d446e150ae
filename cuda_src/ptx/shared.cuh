// The block's dynamic shared memory.
#pragma once

#include "ptx/types.cuh"

// All of it as one struct, on a multiple of 1,024 bytes as the swizzle needs.
template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void* shared_pointer(u32 address) { return __cvta_shared_to_generic(address); }

// The same number. The compiler forgets how it was found, so it cannot mix that arithmetic into what follows.
DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// The same place. Constant offsets are then added in the instructions that use it, instead of each being worked into a
// register of its own.
template <class T>
DEVICE T* opaque(T* shared) {
  return static_cast<T*>(shared_pointer(opaque(shared_address(shared))));
}
