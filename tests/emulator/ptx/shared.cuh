#pragma once

#include "ptx/types.cuh"

template <class Layout>
DEVICE Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_base());
}

DEVICE u32 shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <class T>
DEVICE T* opaque(T* shared) {
  return shared;
}
