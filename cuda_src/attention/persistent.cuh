// How a persistent block with loading warps finds its tiles.
#pragma once

#include "attention/schedule.cuh"
#include "attention/tickets.cuh"
#include "tile/maybe.cuh"
#include "tile/outbox.cuh"

// One warp finds the block's tiles, and mails them to the others. All lanes of a warp call together.
class Mailbox {
 public:
  struct Storage {
    RingBarriers<2> barriers;
    Barrier asked;
    Tile tiles[2];
    bool exists[2];
    Maybe<kIsPaired, Relay> relay;

    DEVICE void initialize(int reading_warps) {
      barriers.initialize(1, reading_warps);
      asked.initialize(1);
      if constexpr (kIsPaired) (*relay).barriers.initialize(1, 1);
    }
  };

  DEVICE explicit Mailbox(Storage& storage) : storage_(storage), ring_(storage.barriers) {}

  // The block's own number comes first, then whichever ticket is next when it is asked for, until none is left.
  // This warp calls `posted(tile)` after mailing each. If others wait for that work, `kHurries` hides the draw under
  // it. The blocks of a pair get the same tiles.
  template <bool kKeyRows, int kRows, bool kHurries = false, int kHeads = 1, class Posted>
  DEVICE void serve(const Attention& call, Posted posted) {
    int drawn;
    Ring<1> relaying((*storage_.relay).barriers);
    auto next_ticket = [&] {
      const int own = __shfl_sync(kAllLanes, drawn, 0);
      return ticket_holders() + (kIsPaired ? (*storage_.relay).pass(relaying, own) : own);
    };
    for (int ticket = blockIdx.x / kClusterBlocks; ticket < call.schedule.tickets; ticket = next_ticket()) {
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

  template <bool kKeyRows, int kColumns, class... Work>
  DEVICE void store(int warp, const Tensor& tensor, const RowMap& map, const Tile& strip,
                    const Fragment<kColumns>& fragment, Work... meanwhile) {
    const Side& side = strip.sequence.row_side<kKeyRows>();
    if constexpr (kOutboxColumns > 0) {
      boxes[warp].send(fragment, map, {strip.sequence.batch(), strip.head, side.begin, side.rows}, strip.first_row,
                       meanwhile...);
    } else {
      store_strip<kKeyRows>(tensor, strip, fragment);
      __syncwarp();
      (meanwhile(), ...);
    }
  }
};
