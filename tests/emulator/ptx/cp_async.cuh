#pragma once

#include "ptx/shared.cuh"

template <class T>
DEVICE T* opaque_global(T* global) {
  return global;
}

template <int kShift, class T>
DEVICE T* advanced(T* global, i64 units) {
  return reinterpret_cast<T*>(reinterpret_cast<u64>(global) + (u64(units) << kShift));
}

template <int kBytes = 16>
DEVICE void cp_async(void* shared, const void* global, bool valid) {
  emulator::cp_async(shared, global, kBytes, valid ? kBytes : 0);
}

DEVICE void cp_async_streaming(void* shared, const void* global, bool valid) { cp_async(shared, global, valid); }

DEVICE void cp_async_commit() { emulator::commit(emulator::kCpAsync); }

template <int kPending>
DEVICE void cp_async_wait() {
  emulator::wait(emulator::kCpAsync, kPending);
}
