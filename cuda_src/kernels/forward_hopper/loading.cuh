// The warps of kernels/forward_hopper.cu that find its tiles and fill its rings.
#pragma once

#include "attention/box_feed.cuh"
#include "attention/row_feed.cuh"
#include "kernels/forward_hopper/shared.cuh"

// A single stage of Q comes free long after a deep ring has room for the next tile's rows.
constexpr bool kLoadsQueriesLate = kSharesRing && kQueryStages == 1;

// A tile that starts amid the stores waits for its ticket. So do rows in a shared ring, unless two landed steps give
// their warps a lead.
constexpr bool kHurries = (kSharesRing && kLandedSteps == 1) || kStartsAmidStores;

// Calls `posted(tile)` after each.
template <class Posted>
DEVICE void find_tiles(const HopperParams& params, Shared& shared, Posted posted) {
  Mailbox(shared.mailbox).serve<false, kTicketTokens, kHurries, kTicketHeads>(params.call, [&](const Tile& tile) {
    if (kQueryStages == 1 && elect_one()) {
      const Tile own = own_part(tile);
      UNROLL
      for (int head = 0; head < kTileHeads; ++head)
        query_rows(own, head).prefetch<kTileHeads>(shared.q[0], params.q, own.first_row);
    }
    posted(tile);
  });
}

DEVICE void load_queries(const HopperParams& params, Shared& shared, Ring<kQueryStages>& q, const Tile& tile) {
  q.wait_until_free();
  if (elect_one()) {
    const Tile own = own_part(tile);
    q.filled().arrive_and_expect(sizeof(shared.q[0]));
    UNROLL
    for (int head = 0; head < kTileHeads; ++head) {
      query_rows(own, head).load_box<kTileTokens>(shared.q[q.stage()], head * kTileTokens, params.q, own.first_row,
                                                  q.filled());
    }
  }
  q.advance();
}

DEVICE void load_boxes(const HopperParams& params, Shared& shared, int warp) {
  const Mailbox mailbox(shared.mailbox);
  if (warp == 0) {
    Ring<kQueryStages> q(shared.q_barriers);
    find_tiles(params, shared, [&](const Tile& tile) { load_queries(params, shared, q, tile); });
  } else if (warp == 1) {
    feed_boxes<kHeadSize>(params.call, mailbox, params.k, shared.k, shared.k_barriers, true);
  } else if (warp == 2) {
    feed_boxes<kValueSize>(params.call, mailbox, params.v, shared.v, shared.v_barriers, false);
  }
}

// K is a step ahead of V, so its first warp can find the next tile sooner. V's second loads Q.
template <bool kKeys, bool kValues>
DEVICE void load_rows(const HopperParams& params, Shared& shared, int warp) {
  const Attention& call = params.call;
  Mailbox mailbox(shared.mailbox);
  KeyBarriers& barriers = kKeys ? shared.k_barriers : shared.v_barriers;
  Ring<kStages> ring(barriers);
  Landing& landing = *shared.landing;
  const Ring<1> arrivals(landing.arrivals[4 * kKeys + warp]);
  LoadingWarp loading = {call, warp, landing, arrivals, {landing, shared.k[0], kKeys ? first_own_key() : 0}};
  const KeyFeed k(loading, {call.k, params.k_steps, params.k}, shared.k);
  const ValueFeed v(loading, {call.v, params.v_steps, params.v}, shared.v);
  auto load = [&](const Tile& tile, auto started) {
    loading.own.renew();
    const RowFinder finder(call, tile, loading.own.row);
    if constexpr (!kKeys) feed_rows(finder, ring, barriers, false, warp, started, v);
    if constexpr (!kKeys && kLendsStage) lend_stage(ring);
    if constexpr (!kValues) feed_rows(finder, ring, barriers, true, warp, started, k);
    if constexpr (kKeys && kValues) feed_rows(finder, ring, barriers, true, warp, started, k, v);
  };
  if (kKeys && warp == 0) {
    find_tiles(params, shared, [&](const Tile& tile) {
      load(tile, [] {});
      mailbox.ask_for_next();
    });
  } else {
    while (mailbox.has_next()) {
      Ring<kQueryStages> q(shared.q_barriers, mailbox.ring());
      const Tile tile = mailbox.take();
      auto load_q_if = [&](bool is_time) {
        if (is_time && kValues && warp == 1) load_queries(params, shared, q, tile);
      };
      load_q_if(!kLoadsQueriesLate);
      load(tile, [&] { load_q_if(kLoadsQueriesLate); });
    }
  }
}
