#pragma once

#include "ptx/types.cuh"

template <class Layout>
DEVICE Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_base());
}

DEVICE u32 shared_address(const void* pointer) { return emulator::shared_address(pointer); }

DEVICE void* shared_pointer(u32 address) {
  return static_cast<u8*>(emulator::shared_base()) + (address - shared_address(emulator::shared_base()));
}

DEVICE u32 opaque(u32 value) { return value; }

template <class T>
DEVICE T* opaque(T* shared) {
  return shared;
}
