// Votes, shuffles, and the four kinds of barrier.
#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

// Of a block or a cluster. Threads that have returned count as arrived.
struct FullBarrier {
  u64 round;
  u32 arrived, returned;
  int votes, result;
} block_barriers[kMaxClusterBlocks], cluster_barrier;

struct NamedBarrier {
  u64 round;
  int arrived, threads;
} named_barriers[kMaxClusterBlocks][16];

struct MemoryBarrier {
  u64 events;
  u32 parity;
  int arrivals, missing_arrivals, missing_bytes;
  std::deque<Load> loads;
};
std::deque<MemoryBarrier> memory_barriers[kMaxClusterBlocks];

// An initialised mbarrier holds this plus its index.
constexpr u64 kBarrierTag = 0x7ff9'7fff'7fff'0000;
constexpr int kBarrierLimit = 1 << 20;

void require_full(unsigned mask) {
  if (mask != ~0u) fail("warp collectives are emulated for the full mask only, not %#x", mask);
}

void release_if_complete(FullBarrier& barrier, u32 blocks) {
  if (!barrier.arrived || barrier.arrived + barrier.returned < blocks * launch.threads) return;
  barrier.result = barrier.votes;
  barrier.arrived = barrier.votes = 0;
  wake(barrier.round);
}

int synchronize(FullBarrier& barrier, u32 blocks, bool vote, const char* name) {
  ++barrier.arrived;
  barrier.votes += vote;
  const u64 round = barrier.round;
  release_if_complete(barrier, blocks);
  sleep_on(barrier.round, round, name);
  return barrier.result;
}

MemoryBarrier& find(void* address, u32 rank) {
  check_shared("mbarrier", address, 8, 8);
  const u64 index = *reinterpret_cast<u64*>(place_in_block("an mbarrier operation", rank, address)) - kBarrierTag;
  if (index < memory_barriers[rank].size()) return memory_barriers[rank][index];
  fail("an mbarrier%s is not initialised, or was overwritten", rank == current_rank ? "" : " of the other block");
}

void advance_if_complete(MemoryBarrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals;
  wake(barrier.events);
}

}  // namespace

void begin_cluster_barriers() {
  cluster_barrier = {};
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    block_barriers[rank] = {};
    for (NamedBarrier& barrier : named_barriers[rank]) barrier = {};
    memory_barriers[rank].clear();
  }
}

void end_thread_barriers() {
  ++block_barriers[current_rank].returned;
  release_if_complete(block_barriers[current_rank], 1);
  ++cluster_barrier.returned;
  release_if_complete(cluster_barrier, launch.cluster_blocks);
}

void end_block_barriers() {
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    for (const MemoryBarrier& barrier : memory_barriers[rank]) {
      for (const Load& load : barrier.loads) {
        if (rank == current_rank) fail("the block ends with a load in flight that no thread waited for");
        if (u64(load.source) - u64(shared_window) < kSharedWindow) {
          fail("the block ends while bulk_copy_to_block still reads its shared memory");
        }
      }
    }
  }
}

unsigned ballot(const char* name, unsigned mask, bool vote) {
  require_full(mask);
  u32 value = vote;
  collective(name, &value, [](void* const* lanes) {
    u32 votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= *static_cast<u32*>(lanes[lane]) << lane;
    for (int lane = 0; lane < 32; ++lane) *static_cast<u32*>(lanes[lane]) = votes;
  });
  return value;
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane) {
  require_full(mask);
  struct Slot {
    u64 given, taken;
    int source;
  } own{value, 0, source_lane};
  collective("a shuffle", &own, [](void* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      Slot& slot = *static_cast<Slot*>(lanes[lane]);
      slot.taken = static_cast<Slot*>(lanes[slot.source])->given;
    }
  });
  return own.taken;
}

int synchronize_block(bool vote) { return synchronize(block_barriers[current_rank], 1, vote, "__syncthreads"); }

void synchronize_cluster() {
  collective("synchronize_cluster");  // the instructions are `.aligned`
  synchronize(cluster_barrier, launch.cluster_blocks, false, "synchronize_cluster");
}

// The hardware counts whole warps.
void named_barrier(int name, int threads, bool wait) {
  if (name < 1 || name > 15 || threads < 32 || threads % 32) fail("no named barrier %d of %d threads", name, threads);
  struct Arrival {
    int name, threads;
    u64 round;
  } own{name, threads};
  collective(wait ? "named_barrier_wait" : "named_barrier_arrive", &own, [](void* const* lanes) {
    const Arrival& first = *static_cast<Arrival*>(lanes[0]);
    NamedBarrier& barrier = named_barriers[current_rank][first.name];
    for (int lane = 0; lane < 32; ++lane) {
      Arrival& arrival = *static_cast<Arrival*>(lanes[lane]);
      if (arrival.name != first.name) fail("divergent warp collective: lanes name different barriers");
      arrival.round = barrier.round;
    }
    if (barrier.arrived && barrier.threads != first.threads) {
      fail("named barrier %d is used for both %d and %d threads", first.name, barrier.threads, first.threads);
    }
    barrier.threads = first.threads;
    barrier.arrived = (barrier.arrived + 32) % barrier.threads;
    if (!barrier.arrived) wake(barrier.round);
  });
  if (wait) sleep_on(named_barriers[current_rank][name].round, own.round, "a named barrier");
}

void barrier_initialize(void* address, int arrivals) {
  check_shared("mbarrier", address, 8, 8);
  if (arrivals < 1 || arrivals >= kBarrierLimit) fail("an mbarrier cannot count %d arrivals", arrivals);
  *static_cast<u64*>(address) = kBarrierTag + memory_barriers[current_rank].size();
  memory_barriers[current_rank].push_back({0, 0, arrivals, arrivals});
}

void barrier_arrive(void* address, int expected_bytes, unsigned rank) {
  MemoryBarrier& barrier = find(address, rank);
  if (expected_bytes < 0 || expected_bytes >= kBarrierLimit) fail("an mbarrier cannot expect %d bytes", expected_bytes);
  if (!barrier.missing_arrivals) fail("an arrival at an mbarrier whose phase has all its arrivals and is not complete");
  barrier.missing_bytes += expected_bytes;
  --barrier.missing_arrivals;
  advance_if_complete(barrier);
  if (!barrier.missing_arrivals) wake(barrier.events);
}

void barrier_attach(void* address, const Load& load, u32 rank) {
  MemoryBarrier& barrier = find(address, rank);
  barrier.loads.push_back(load);
  wake(barrier.events);
}

void barrier_wait(void* address, unsigned parity) {
  MemoryBarrier& barrier = find(address, current_rank);
  if (parity > 1) fail("an mbarrier's parity is 0 or 1, not %u", parity);
  while (barrier.parity == parity) {
    if (barrier.missing_arrivals || barrier.loads.empty()) {
      sleep_on(barrier.events, barrier.events, "an mbarrier");
      continue;
    }
    const Load& load = barrier.loads.front();
    load.land(load);
    barrier.missing_bytes -= load.bytes;
    barrier.loads.pop_front();
    advance_if_complete(barrier);
  }
}

}  // namespace emulator
