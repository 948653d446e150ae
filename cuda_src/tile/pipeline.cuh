// A ring of shared-memory stages that one warp fills and others read.
#pragma once

#include "ptx/barrier.cuh"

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

  DEVICE int stage() const { return kStages == 1 ? 0 : turn_ - lap() * kStages; }

  // The writer waits until the stage is free, has its writes arrive at `filled()`, and advances.
  DEVICE void wait_until_free() { barriers_.freed[stage()].wait(~lap() & 1); }
  DEVICE Barrier& filled() { return barriers_.filled[stage()]; }
  DEVICE void advance() {
    // One lane has just acted alone. Unless ptxas sees the warp rejoin inside a loop, it gives up uniform registers
    // for the whole loop, and the few that a loading warp has of the others spill.
    __syncwarp();
    turn_ = turn_ == 2 * kStages - 1 ? 0 : turn_ + 1;
  }

  // A reader waits until the stage is filled, and releases it when all its lanes have done with it.
  DEVICE void wait_until_filled() { filled().wait(lap() & 1); }
  DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) barriers_.freed[stage()].arrive();
    advance();
  }

 private:
  DEVICE u32 lap() const { return turn_ >= kStages; }

  RingBarriers<kStages>& barriers_;
  u32 turn_ = 0;
};
