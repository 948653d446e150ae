#pragma once

#include "ptx/shared.cuh"

DEVICE void cp_async(void* shared, const void* global, bool valid) {
  emulator::cp_async(shared, global, 16, valid ? 16 : 0);
}

DEVICE void cp_async_commit() { emulator::commit(emulator::kCpAsync); }

template <int kPending>
DEVICE void cp_async_wait() {
  emulator::wait(emulator::kCpAsync, kPending);
}
