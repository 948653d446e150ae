// How a persistent block with loading warps finds its tiles.
#pragma once

#include "attention/schedule.cuh"
#include "attention/visibility.cuh"
#include "tile/maybe.cuh"
#include "tile/outbox.cuh"
#include "tile/pipeline.cuh"

// A launch draws exactly as many times as it has tickets, and the last draw wraps its counter back to zero.
__device__ u32 ticket_counters[kTicketCounters];

// Only the first lane gets it, and does not wait for it until it is used.
DEVICE int draw_after(const Schedule& schedule, int ticket) {
  if (schedule.counter < 0) return ticket;
  return lane_index() == 0 ? atomicInc(&ticket_counters[schedule.counter], schedule.tickets - 1) : 0;
}

// Whether it does no harm to draw the next ticket a whole tile early: the tile is short, and the waves that remain
// can even out what that costs.
template <bool kKeyRows, int kRows>
DEVICE bool may_draw_early(const Attention& call, const Tile& tile, int ticket) {
  const int start = columns_in_window<kKeyRows>(call, tile.sequence, tile.first_row).start;
  const int stop = columns_in_window<kKeyRows>(call, tile.sequence, tile.first_row + kRows - 1).stop;
  return stop - start <= 2048 && ticket + 3 * gridDim.x < call.schedule.tickets;
}

// One warp finds the block's tiles, and mails them to the others. All lanes of a warp call together.
class Mailbox {
 public:
  struct Storage {
    RingBarriers<2> barriers;
    Barrier asked;
    Tile tiles[2];
    bool exists[2];

    DEVICE void initialize(int reading_warps) {
      barriers.initialize(1, reading_warps);
      asked.initialize(1);
    }
  };

  DEVICE explicit Mailbox(Storage& storage) : storage_(storage), ring_(storage.barriers) {}

  // The block's own number comes first, then whichever ticket is next when it is asked for, until none is left.
  // This warp calls `posted(tile)` after mailing each. If others wait for that work, `kHurries` hides the draw under
  // it.
  template <bool kKeyRows, int kRows, bool kHurries = false, int kHeads = 1, class Posted>
  DEVICE void serve(const Attention& call, Posted posted) {
    int drawn;
    for (int ticket = blockIdx.x; ticket < call.schedule.tickets;
         ticket = gridDim.x + __shfl_sync(kAllLanes, drawn, 0)) {
      const Tile tile = locate<kKeyRows, kRows, kHeads>(call, ticket);
      const bool is_early = kHurries && may_draw_early<kKeyRows, kRows>(call, tile, ticket);
      if (is_early) drawn = draw_after(call.schedule, ticket);
      if (has_rows<kKeyRows>(tile)) {
        const u32 parity = ring_.stage();
        post(tile, true);
        posted(tile);
        storage_.asked.wait(parity);
      }
      if (!is_early) drawn = draw_after(call.schedule, ticket);
    }
    post({}, false);
  }

  // One warp asks once for each tile, near its end: a block that draws earlier may take work that it is last to
  // reach.
  DEVICE void ask_for_next() {
    if (lane_index() == 0) storage_.asked.arrive();
  }

  DEVICE bool has_next() {
    ring_.wait_until_filled();
    return __any_sync(kAllLanes, storage_.exists[ring_.stage()]);
  }

  // It advances once for each tile.
  DEVICE const Ring<2>& ring() const { return ring_; }

  DEVICE const Tile& peek() const { return storage_.tiles[ring_.stage()]; }

  DEVICE Tile take() {
    const Tile tile = peek();
    ring_.release();
    return tile;
  }

 private:
  DEVICE void post(const Tile& tile, bool exists) {
    ring_.wait_until_free();
    __syncwarp();
    if (lane_index() == 0) {
      storage_.tiles[ring_.stage()] = tile;
      storage_.exists[ring_.stage()] = exists;
      ring_.filled().arrive();
    }
    ring_.advance();
  }

  Storage& storage_;
  Ring<2> ring_;
};

DEVICE TensorRows query_rows(const Tile& tile, int later_heads = 0) {
  return {tile.sequence.batch(), tile.head + later_heads, tile.sequence.queries.begin, tile.sequence.queries.length};
}

DEVICE TensorRows key_rows(const Tile& tile) {
  return {tile.sequence.batch(), tile.head, tile.sequence.keys.begin, tile.sequence.keys.length};
}

// Where a block's results leave from. With no room for outboxes, `kOutboxColumns` is 0 and the warps store them.
template <int kWarps>
struct Outboxes {
  Maybe<(kOutboxColumns > 0), Outbox<kOutboxColumns ? kOutboxColumns : 64>[kWarps]> boxes;

  template <bool kKeyRows, int kColumns>
  DEVICE void store(int warp, const Tensor& tensor, const RowMap& map, const Tile& strip,
                    const Fragment<kColumns>& fragment) {
    const Side& side = strip.sequence.row_side<kKeyRows>();
    if constexpr (kOutboxColumns > 0) {
      boxes[warp].send(fragment, map, {strip.sequence.batch(), strip.head, side.begin, side.rows}, strip.first_row);
    } else {
      store_strip<kKeyRows>(tensor, strip, fragment);
      __syncwarp();
    }
  }
};
