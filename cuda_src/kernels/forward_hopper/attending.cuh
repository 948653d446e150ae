// The warps of kernels/forward_hopper.cu that multiply, weigh and store.
#pragma once

#include "attention/forward.cuh"
#include "attention/widening.cuh"
#include "kernels/forward_hopper/shared.cuh"

// Releasing K and Q holds up the exponentials, unless it waits to go under them. A single stage of Q, K's own ring when
// it is filled row by row, and dropout's long steps cannot spare that time.
constexpr bool kReleasesEarly = kQueryStages == 1 || kLoaders == 2 || kHasDropout;

// If a tile's Q has a place of its own and needs no converting, its first product runs under the stores of the tile
// before.
constexpr bool kStartsEarly = kQueryStages > 1 && !kIsQuantized;
constexpr bool kHasScoresReady = kStartsEarly || kStartsAmidStores;  // when `attend` begins

// Either each warpgroup has a run of a tile's tokens in one head, or all count as having all of them.
constexpr bool kSharesTokens = kTileTokens == kWarpgroupRows || kTileTokens % kWarpgroupRows != 0;
constexpr int kWarpgroupTokens = kSharesTokens ? kTileTokens : kWarpgroupRows;

DEVICE Tile strip_of(const Tile& tile, int warp) {
  const int head = kTileHeads == 1 ? 0 : u32(warp) / (kTileTokens / kStripRows);
  return tile.with_head(tile.head + head).from_row(warp * kStripRows - head * kTileTokens);
}

// For an fp8 cache. Each warp converts its own strip, and writes back the channels that it does not hold.
DEVICE void convert_queries(SwizzledTile<Factor, kTileQueries, kHeadSize>& stage, int warp, float key_scale,
                            Real (&scales)[2], RoundedFragment<kHeadSize>& strip) {
  const u32 own = shared_address(stage.at(lane_index() % 16, lane_index() / 16 * 8)) + warp * kStripRows * 128;
  UNROLL
  for (int step = 0; step < kHeadSize / 16; ++step)
    load_matrices<false>(strip.steps[step], stage.moved(own, 0, 16 * step));
  UNROLL
  for (int half = 0; half < 2; ++half) {
    auto pair_at = [&](int index) -> u32& { return strip.steps[index / 2][index % 2 * 2 + half]; };
    scales[half] = convert_query_quickly<Element, kHeadSize / 8>(key_scale, pair_at);
  }
  UNROLL
  for (int step = kHeldChannels / 16; step < kHeadSize / 16; ++step)
    store_matrices(stage.moved(own, 0, 16 * step), strip.steps[step]);
}

// What a warp carries from one step of a tile to the next.
struct Progress {
  KeyWalk& walk;
  ForwardStrip& strip;
  RoundedFragment<kTileKeys> weights;  // of the latest step, which are not yet in `out`
  Fragment<kValueSize> out;
  Interval common_keys;
};

class AttendingWarp {
  using Queries = SharedOperand<Factor, false, kTileQueries>;

 public:
  DEVICE AttendingWarp(const HopperParams& params, Shared& shared, int warp)
      : params_(params),
        call_(params.call),
        shared_(shared),
        warp_(warp),
        mailbox_(shared.mailbox),
        q_(shared.q_barriers),
        k_(shared.k_barriers),
        v_(kSharesRing ? shared.k_barriers : shared.v_barriers),
        turns_(warp / 4) {}

  DEVICE void run() {
    go_to_next_tile();
    while (has_tile_) {
      if constexpr (!kHasScoresReady) start_first_scores();
      attend(mailbox_.take());
    }
    bulk_wait_read<0>();
  }

 private:
  DEVICE void attend(const Tile whole) {
    const Tile tile = own_part(whole), own = strip_of(tile, warp_);
    KeyWalk walk(call_, whole);
    ForwardStrip strip(call_, own);
    Step first_step = next_or_outside(walk);  // with no step, all is hidden, even a NaN bias past `q_lens`
    first_step.partial |= lacks_page();
    auto finish_first_scores = [&] {
      if constexpr (!kHasScoresReady) finish_products<0>(scores_);
      release_inputs(walk);
    };
    const int first_row = kSharesTokens ? tile.first_row : strip_of(tile, warp_ / 4 * 4).first_row;
    if (first_row + kWarpgroupTokens <= 0 || first_row >= tile.sequence.queries.rows) {
      finish_first_scores();
      return keep_in_step(walk);
    }
    const int stop = columns_in_window<false>(call_, tile.sequence, first_row + kWarpgroupTokens - 1).stop;
    finish_first_scores();
    while (!kSharesTokens && kTileTokens > kTileKeys && first_step.first_column >= stop && walk.more()) {
      first_step = walk.next();
      skip_to(first_step, walk);
    }

    if constexpr (kIsQuantized) strip.absorb(query_scales_);
    strip.weigh<true>(scores_, first_step);
    Progress progress = {walk, strip, rounded<Factor>(scores_), {}, strip.common_keys()};
    if constexpr (kValuesFirst) wait_for_values();
    NO_UNROLL
    while (walk.more()) {
      const Step step = walk.next();
      kValuesFirst ? take_values_first(progress, step) : take_scores_first(progress, step);
    }
    if constexpr (!kReleasesEarly) q_.release();
    finish_tile(own, progress);
  }

  // A warpgroup with no rows leaves the tensor cores to the others.
  DEVICE void keep_in_step(KeyWalk& walk) {
    for (bool last = false; !last; v_.release()) {
      last = !walk.more();
      if (!last) {
        walk.next();
        k_.wait_until_filled();
        release_inputs(walk);
      }
      turns_.wait();
      turns_.pass();
      wait_for_values();
    }
    if constexpr (kLendsStage) v_.wait_until_filled(), v_.release();
    if constexpr (!kReleasesEarly) q_.release();
    go_to_next_tile();
  }

  // Only later warpgroups may see the keys of a tall tile's first steps.
  DEVICE void skip_to(Step& step, const KeyWalk& walk) {
    k_.wait_until_filled();
    turns_.wait();
    start_scores();
    turns_.pass();
    wait_for_values();
    v_.release();
    step.partial |= lacks_page();
    finish_products<0>(scores_);
    release_inputs(walk);
  }

  // The softmax can start while the warpgroup's own product with V runs.
  DEVICE void take_scores_first(Progress& progress, Step step) {
    auto& [walk, strip, weights, out, common_keys] = progress;
    auto found = strip.look_up<kTileKeys>(step);
    k_.wait_until_filled();
    turns_.wait();
    start_scores();
    // ptxas would work out the distance after the wait for the scores, which the short steps over fp8 feel.
    if constexpr (kHasAlibi && kIsQuantized) pin(found.distances[0]), keep_order();
    wait_for_values();
    if constexpr (kWovenSlots > 0) {
      found.step.partial |= lacks_page();
      start_woven_out(progress, found);
      turns_.pass();
      keep_order();
    } else {
      start_out(progress);
      turns_.pass();
      found.step.partial |= lacks_page();
      finish_products<1>(scores_);
    }
    if constexpr (kReleasesEarly) release_inputs(walk);
    auto finish_out = [&] {
      finish_products<0>(progress.out);
      v_.release();
      if constexpr (!kReleasesEarly) release_inputs(progress.walk);
    };
    if constexpr (kHasDropout) {  // It leaves no registers to keep the scores for a second attempt.
      strip.weigh(scores_, found);
      pin(scores_);
      finish_out();
      weights = rounded<Factor>(scores_);
      strip.rescale(out);
    } else {
      auto wait = [&](Real(&early_sums)[2]) {
        if constexpr (kEarlyKeys > 0) compute_first(early_sums);
        finish_out();
      };
      strip.score<kWovenSlots*(kTileKeys / 16 - 1)>(scores_, found, common_keys);
      strip.venture<kEarlyKeys>(scores_, out, wait, [&](const Fragment<kTileKeys>& exact) {
        progress.weights = rounded<Factor>(exact);
        pin(progress.weights);
      });
    }
  }

  // Waits for the scores, and changes some in each gap of the product with V.
  DEVICE void start_woven_out(Progress& progress, const ForwardStrip::Lookups<kTileKeys>& found) {
    static_assert(kWovenSlots == 0 || (kTileKeys > 16 && !kHasDropout));
    start_out(progress, [&](int gap) {
      if (gap == 0) finish_products<1>(scores_);
      progress.strip.change(scores_, found, {gap * kWovenSlots, (gap + 1) * kWovenSlots});
      pin(scores_);
    });
  }

  // Scores and weights never need registers at once. A wait at the start of a turn would idle the tensor cores, so K
  // is awaited under the product with V, and the next V at the end of the step.
  DEVICE void take_values_first(Progress& progress, Step step) {
    auto& [walk, strip, weights, out, common_keys] = progress;
    auto found = strip.look_up<kTileKeys>(step);
    turns_.wait();
    start_out(progress);
    k_.wait_until_filled();
    found.step.partial |= lacks_page();
    finish_products<0>(out);
    start_scores();
    turns_.pass();
    v_.release();
    finish_products<0>(scores_);
    release_inputs(walk);
    strip.score(scores_, found, common_keys);
    strip.survey(scores_, out);
    strip.exponentiate(scores_, found);
    weights = rounded<Factor>(scores_);
    pin(weights);
    wait_for_values();
  }

  DEVICE void finish_tile(const Tile& own, Progress& progress) {
    turns_.wait();
    wait_for_values();
    start_out(progress);
    if constexpr (kStartsEarly) look_for_tile(), prepare_tile(), start_first_scores();
    turns_.pass();
    if constexpr (!kStartsEarly) look_for_tile();
    progress.strip.conclude(scale_of(call_.v_scale, kv_head_of(call_, own.head)));
    finish_products<kStartsEarly>(progress.out);
    if constexpr (!kReusesKeys) v_.release();
    progress.strip.normalize(progress.out);
    Exits& outboxes = wait_for_outboxes();
    if constexpr (kStartsAmidStores) {
      auto start_tile = [&] { prepare_tile(), start_first_scores(); };
      outboxes.store<false>(warp_, call_.out, params_.result, own, progress.out, start_tile);
    } else {
      outboxes.store<false>(warp_, call_.out, params_.result, own, progress.out);
    }
    kHasScoresReady ? finish_products<0>(scores_) : prepare_tile();
    if constexpr (kBorrowsOutboxes) bulk_wait_read<0>(), v_.release();
  }

  DEVICE Exits& wait_for_outboxes() {
    if constexpr (kLendsStage) {
      v_.wait_until_filled();
      return reinterpret_cast<Exits&>(shared_.v[v_.stage()]);
    } else if constexpr (kReusesKeys) {
      q_.wait_until_free();  // All warps then have their last scores.
      return reinterpret_cast<Exits&>(shared_.k[v_.stage()]);
    } else {
      return *shared_.outboxes;
    }
  }

  // Where there are no stores for its first product to run under.
  DEVICE void go_to_next_tile() {
    look_for_tile();
    prepare_tile();
    if constexpr (kHasScoresReady) start_first_scores(), finish_products<0>(scores_);
  }

  DEVICE void look_for_tile() { has_tile_ = mailbox_.has_next(); }

  DEVICE void prepare_tile() {
    held_ = {};  // or all of the last tile's would seem to be needed still
    // Pairs and options need these two registers as well. Freeing them everywhere slows head sizes 80 and 112.
    if constexpr (kIsPaired || kChangesScores || kHasAlibi || kHasRange) query_scales_[0] = query_scales_[1] = 0;
    if (!has_tile_) return;
    const Real key_scale = scale_of(call_.k_scale, kv_head_of(call_, mailbox_.peek().head));
    q_.wait_until_filled();
    if constexpr (kIsQuantized) convert_queries(shared_.q[q_.stage()], warp_, key_scale, query_scales_, held_);
  }

  // With no tile left this multiplies leftovers, because ptxas serialises products that are started conditionally.
  // A converted Q is still whole in the registers. The next turn's barrier orders what was written back of it.
  DEVICE void start_first_scores() {
    if (has_tile_) k_.wait_until_filled();
    if constexpr (kQueryStages > 1) queries_ = own_queries();
    start_scores<kIsQuantized ? kHeadSize : 0>();
    if constexpr (kIsQuantized && kHeldChannels < kHeadSize) fence_async_proxy();
  }

  DEVICE Queries own_queries() const { return rows_of(shared_.q[q_.stage()], warp_ / 4 * kWarpgroupRows); }

  template <int kHeld = kHeldChannels>
  DEVICE void start_scores() {
    auto queries = kQueryStages > 1 ? queries_ : own_queries();
    pin(queries.start);
    start_product<kHeadSize, kHeld>(scores_, queries, rows_of(shared_.k[k_.stage()]), held_.steps);
  }

  template <class... Work>
  DEVICE void start_out(Progress& progress, Work... between) {
    start_adding_product(progress.out, progress.weights, columns_of(shared_.v[v_.stage()]), between...);
  }

  DEVICE void wait_for_values() {
    if constexpr (!kSharesRing) v_.wait_until_filled();
  }

  DEVICE void release_inputs(const KeyWalk& walk) {
    kSharesRing ? k_.advance() : k_.release<kIsPaired>();
    if (kReleasesEarly && !walk.more()) q_.release();
  }

  DEVICE bool lacks_page() const { return shared_.k_barriers.lacks_page(k_.stage()); }

  const HopperParams& params_;
  const Attention& call_;
  Shared& shared_;
  const int warp_;
  Mailbox mailbox_;
  Ring<kQueryStages> q_;
  Ring<kStages> k_, v_;
  const Turns<kConsumers> turns_;
  bool has_tile_;
  Queries queries_;  // of several stages, which would cost each turn some instructions to tell apart
  Fragment<kTileKeys> scores_;
  Real query_scales_[2];             // what the scores over an fp8 cache lack
  RoundedFragment<kHeadSize> held_;  // Q, of which only `kHeldChannels` stay in registers
};
