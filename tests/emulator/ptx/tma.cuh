#pragma once

#include "ptx/barrier.cuh"

DEVICE void tma_load(void* shared, const TensorMap& map, Barrier& barrier, int c0, int c1, int c2, int c3, int c4) {
  emulator::tma_load(shared, &map, &barrier, {c0, c1, c2, c3, c4});
}

DEVICE void tma_store(const void* shared, const TensorMap& map, int c0, int c1, int c2, int c3, int c4) {
  emulator::tma_store(shared, &map, {c0, c1, c2, c3, c4});
}

DEVICE void tma_prefetch(const TensorMap&, int, int, int, int, int) {}

DEVICE void bulk_load(void* shared, const void* global, int bytes, Barrier& barrier) {
  emulator::bulk_load(shared, global, bytes, &barrier);
}

DEVICE void bulk_add(float* global, const float* shared, int bytes) { emulator::bulk_add(global, shared, bytes); }
DEVICE void bulk_commit() { emulator::commit(emulator::kBulk); }

template <int kPending>
DEVICE void bulk_wait_read() {
  emulator::wait(emulator::kBulk, kPending);
}
