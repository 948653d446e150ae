#pragma once

#include "ptx/barrier.cuh"

DEVICE u32 block_in_cluster() { return emulator::block_in_cluster(); }
DEVICE void synchronize_cluster() { emulator::synchronize_cluster(); }
DEVICE void arrive_in_block(u32 block, Barrier& barrier) { emulator::barrier_arrive(&barrier, 0, block); }

DEVICE void store_in_block(u32 block, int& place, int value, Barrier& barrier) {
  emulator::store_in_block(block, &place, value, &barrier);
}

DEVICE void bulk_copy_to_block(u32 block, const void* shared, int bytes, Barrier& barrier) {
  emulator::bulk_copy_to_block(block, shared, bytes, &barrier);
}
