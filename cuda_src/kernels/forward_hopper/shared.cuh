// What the loading and the attending warps of kernels/forward_hopper.cu have in common.
#pragma once

#include "attention/persistent.cuh"
#include "attention/row_shares.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumers = kTileQueries / kWarpgroupRows, kLoaderWarps = 4 * kLoaders;
static_assert(kThreads == (kLoaders + kConsumers) * kWarpgroupThreads);

// The widest outputs leave in two parts, and the next tile can start while the copy engine reads the first. That pays
// only over single rows of fp8.
constexpr bool kStartsAmidStores = kValuesFirst && !kLandsBoxes;

using Exits = Outboxes<4 * kConsumers>;

// V's own ring lends the outboxes a stage after each tile. In a shared ring they take the place of its last keys.
constexpr bool kLendsStage = kBorrowsOutboxes && kLoaders == 2, kReusesKeys = kBorrowsOutboxes && !kLendsStage;
static_assert(!kLendsStage || sizeof(Exits) * kStages <= sizeof(KeyStages<kValueSize>));
static_assert(!kReusesKeys ||
              (kSharesRing && kQueryStages == 1 && sizeof(Exits) * kStages <= sizeof(KeyStages<kHeadSize>)));

struct Shared {
  SwizzledTile<Factor, kTileQueries, kHeadSize> q[kQueryStages];
  KeyStages<kHeadSize> k;
  KeyStages<kValueSize> v;
  Maybe<!kBorrowsOutboxes, Exits> outboxes;
  RingBarriers<kQueryStages> q_barriers;
  KeyBarriers k_barriers, v_barriers;
  Mailbox::Storage mailbox;
  alignas(Landing) Maybe<kIsQuantized, Landing> landing;  // `RowSource` needs the alignment even if it is absent
};
static_assert(sizeof(Shared) <= kSharedBytes);
