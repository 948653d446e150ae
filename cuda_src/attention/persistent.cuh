// How a persistent block with loading warps finds its tiles.
#pragma once

#include "attention/schedule.cuh"
#include "tile/pipeline.cuh"
#include "tile/tensor_rows.cuh"

// A launch draws exactly as many times as it has tickets, and the last draw wraps its counter back to zero.
__device__ u32 ticket_counters[kTicketCounters];

// The block's own number comes first, then whichever ticket is next when it asks.
template <bool kKeyRows, int kRows>
class Tickets {
 public:
  // Finds the block's next tile, if there is one. The whole warp calls it.
  DEVICE bool next(const Attention& call, Tile& tile) {
    do {
      ticket_ = ticket_ < 0 ? blockIdx.x : draw(call.schedule);
      if (ticket_ >= call.schedule.tickets) return false;
      tile = locate<kKeyRows, kRows>(call, ticket_);
    } while (!has_rows<kKeyRows>(tile));
    return true;
  }

 private:
  DEVICE int draw(const Schedule& schedule) const {
    if (schedule.counter < 0) return ticket_ + gridDim.x;
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(&ticket_counters[schedule.counter], schedule.tickets - 1);
    return gridDim.x + __shfl_sync(kAllLanes, drawn, 0);
  }

  int ticket_ = -1;
};

// How the warp that draws the tickets tells the others. All lanes of a warp call together.
class Mailbox {
 public:
  struct Storage {
    RingBarriers<2> barriers;
    Tile tiles[2];
    bool exists[2];
  };

  DEVICE explicit Mailbox(Storage& storage) : storage_(storage), ring_(storage.barriers) {}

  // Draws the next tile and passes it on, or the news that none is left.
  template <bool kKeyRows, int kRows>
  DEVICE bool post(Tickets<kKeyRows, kRows>& tickets, const Attention& call, Tile& tile) {
    const bool exists = tickets.next(call, tile);
    ring_.wait_until_free();
    if (lane_index() == 0) {
      storage_.tiles[ring_.stage()] = tile;
      storage_.exists[ring_.stage()] = exists;
      ring_.filled().arrive();
    }
    ring_.advance();
    return exists;
  }

  DEVICE bool receive(Tile& tile) {
    ring_.wait_until_filled();
    tile = storage_.tiles[ring_.stage()];
    const bool exists = __any_sync(kAllLanes, storage_.exists[ring_.stage()]);
    __syncwarp();
    ring_.release();
    return exists;
  }

 private:
  Storage& storage_;
  Ring<2> ring_;
};

DEVICE TensorRows query_rows(const Tile& tile) {
  return {tile.sequence.batch(), tile.head, tile.sequence.queries.begin, tile.sequence.queries.length};
}

DEVICE TensorRows key_rows(const Tile& tile) {
  return {tile.sequence.batch(), tile.head, tile.sequence.keys.begin, tile.sequence.keys.length};
}
