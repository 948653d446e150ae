// A ring of shared-memory stages that some warps fill and others read.
#pragma once

#include "ptx/cluster.cuh"

// The two blocks of a cluster can fill each other's stages.
constexpr bool kIsPaired = kClusterBlocks == 2;
static_assert(kClusterBlocks <= 2);

DEVICE u32 block_in_pair() { return kIsPaired ? block_in_cluster() : 0; }

template <int kStages>
struct RingBarriers {
  Barrier filled[kStages];
  Barrier freed[kStages];

  DEVICE void initialize(int writer_arrivals, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].initialize(writer_arrivals);
      freed[stage].initialize(reading_warps);
    }
  }
};

// One warp's place in the ring.
template <int kStages>
class Ring {
 public:
  DEVICE explicit Ring(RingBarriers<kStages>& barriers) : barriers_(barriers) {}

  // At the same turn as a ring that moves in step with it, which spares a register between their uses.
  template <int kOthers>
  DEVICE Ring(RingBarriers<kStages>& barriers, const Ring<kOthers>& leader) : barriers_(barriers), turn_(leader.turn_) {
    static_assert(kStages <= 2 && kOthers <= 2);
  }

  DEVICE int stage() const { return turn_ % kLap; }

  // The writer waits until the stage is free, has its writes arrive at `filled()`, and advances.
  DEVICE void wait_until_free() { barriers_.freed[stage()].wait(~lap() & 1); }
  DEVICE Barrier& filled() { return barriers_.filled[stage()]; }
  DEVICE void advance() {
    // One lane has just acted alone. Unless ptxas sees the warp rejoin inside a loop, it gives up uniform registers
    // for the whole loop, and the few that a loading warp has of the others spill.
    __syncwarp();
    turn_ += stage() == kStages - 1 ? 1 + kLap - kStages : 1;
  }

  // A reader waits until the stage is filled, and releases it when all its lanes have done with it.
  DEVICE void wait_until_filled() { barriers_.filled[stage()].wait(lap() & 1); }
  template <bool kToOtherBlockToo = false>
  DEVICE void release() {
    __syncwarp();
    if (elect_one()) {
      if constexpr (kToOtherBlockToo) arrive_in_block(block_in_pair() ^ 1, barriers_.freed[stage()]);
      barriers_.freed[stage()].arrive();
    }
    advance();
  }

 private:
  template <int>
  friend class Ring;

  static constexpr u32 kLap = kStages <= 2 ? kStages : 4;  // a power of two, so that the stage is just some bits
  static_assert(kStages <= kLap);

  DEVICE u32 lap() const { return turn_ / kLap; }

  RingBarriers<kStages>& barriers_;
  u32 turn_ = 0;
};
