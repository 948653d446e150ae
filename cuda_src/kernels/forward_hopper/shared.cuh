// What the loading and the attending warps of kernels/forward_hopper.cu have in common.
#pragma once

#include "attention/persistent.cuh"
#include "attention/row_shares.cuh"
#include "tile/warpgroup.cuh"

constexpr int kConsumers = kTileQueries / kWarpgroupRows, kLoaderWarps = 4 * kLoaders;
static_assert(kThreads == (kLoaders + kConsumers) * kWarpgroupThreads);

constexpr bool kSharesRing = kLoadsRows && kLoaders == 1;

// The widest outputs leave in two parts, and the next tile can start while the copy engine reads the first. That pays
// only over single rows of fp8.
constexpr bool kStartsAmidStores = kValuesFirst && !kLandsBoxes;

using Exits = Outboxes<4 * kConsumers>;
static_assert(!kBorrowsOutboxes || (kLoaders == 2 && sizeof(Exits) * kStages <= sizeof(KeyStages<kValueSize>)));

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
