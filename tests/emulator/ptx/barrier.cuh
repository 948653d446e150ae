#pragma once

#include "ptx/shared.cuh"

DEVICE void named_barrier_wait(int name, int threads) { emulator::named_barrier(name, threads, true); }
DEVICE void named_barrier_arrive(int name, int threads) { emulator::named_barrier(name, threads, false); }
DEVICE void fence_async_proxy() { emulator::fence_async_proxy(); }

DEVICE bool elect_one() {
  emulator::collective("elect_one");
  return lane_index() == 0;
}

struct Barrier {
  u64 state;

  DEVICE void initialize(int arrivals) { emulator::barrier_initialize(this, arrivals); }
  DEVICE void arrive() { emulator::barrier_arrive(this, 0); }
  DEVICE void arrive_and_expect(int bytes) { emulator::barrier_arrive(this, bytes); }
  DEVICE void wait(u32 parity) { emulator::barrier_wait(this, parity); }
};
