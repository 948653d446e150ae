// How persistent blocks share out a launch's tickets. The blocks of a cluster all take the same ones.
#pragma once

#include "attention/visibility.cuh"
#include "tile/pipeline.cuh"

// A launch draws exactly as many times as it has tickets, and the last draw wraps its counter back to zero.
__device__ u32 ticket_counters[kTicketCounters];

// Blocks, or pairs of them. A holder's first ticket is its own number, and the drawn ones come after all those.
DEVICE u32 ticket_holders() { return gridDim.x / kClusterBlocks; }

// Only a holder's first lane gets it, and does not wait for it until it is used.
DEVICE int draw_after(const Schedule& schedule, int ticket) {
  if (schedule.counter < 0) return ticket;
  const bool draws = lane_index() == 0 && block_in_pair() == 0;
  return draws ? atomicInc(&ticket_counters[schedule.counter], schedule.tickets - 1) : 0;
}

// Whether it does no harm to draw the next ticket a whole tile early: the tile is short, and the waves that remain
// can even out what that costs.
template <bool kKeyRows, int kRows>
DEVICE bool may_draw_early(const Attention& call, const Tile& tile, int ticket) {
  const int start = columns_in_window<kKeyRows>(call, tile.sequence, tile.first_row).start;
  const int stop = columns_in_window<kKeyRows>(call, tile.sequence, tile.first_row + kRows - 1).stop;
  return stop - start <= 2048 && ticket + 3 * ticket_holders() < call.schedule.tickets;
}

// Takes what the first block of a pair has drawn to the second.
struct Relay {
  RingBarriers<1> barriers;
  int passed;

  // The same warp of both blocks calls this for every draw, with its place in the ring.
  DEVICE int pass(Ring<1>& ring, int drawn) {
    if (block_in_pair() == 0) {
      ring.wait_until_free();
      if (elect_one()) store_in_block(1, passed, drawn, ring.filled());
    } else {
      if (elect_one()) ring.filled().arrive_and_expect(sizeof(passed));
      ring.wait_until_filled();
      drawn = __shfl_sync(kAllLanes, passed, 0);
      if (elect_one()) arrive_in_block(0, barriers.freed[0]);
    }
    ring.advance();
    return drawn;
  }
};
