// Votes, shuffles, and the three kinds of barrier.
#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

struct {
  u64 round;
  u32 arrived, returned;
  int votes, result;
} block_barrier;

struct NamedBarrier {
  u64 round;
  int arrived, threads;
} named_barriers[16];

struct MemoryBarrier {
  u64 events;
  u32 parity;
  int arrivals, missing_arrivals, missing_bytes;
  std::deque<Load> loads;
};
std::deque<MemoryBarrier> memory_barriers;

// An initialised mbarrier holds this plus its index.
constexpr u64 kBarrierTag = 0x7ff9'7fff'7fff'0000;
constexpr int kBarrierLimit = 1 << 20;

void require_full(unsigned mask) {
  if (mask != ~0u) fail("warp collectives are emulated for the full mask only, not %#x", mask);
}

void release_block_if_complete() {
  if (!block_barrier.arrived || block_barrier.arrived + block_barrier.returned < launch.threads) return;
  block_barrier.result = block_barrier.votes;
  block_barrier.arrived = block_barrier.votes = 0;
  wake(block_barrier.round);
}

MemoryBarrier& find(void* address) {
  check_shared("mbarrier", address, 8, 8);
  const u64 index = *static_cast<u64*>(address) - kBarrierTag;
  if (index >= memory_barriers.size()) fail("an mbarrier is not initialised, or was overwritten");
  return memory_barriers[index];
}

void advance_if_complete(MemoryBarrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals;
  wake(barrier.events);
}

}  // namespace

void begin_block_barriers() {
  block_barrier = {};
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  memory_barriers.clear();
}

void end_thread_barriers() {
  ++block_barrier.returned;
  release_block_if_complete();
}

void end_block_barriers() {
  for (const MemoryBarrier& barrier : memory_barriers) {
    if (!barrier.loads.empty()) fail("the block ends with a load in flight that no thread waited for");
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

int synchronize_block(bool vote) {
  ++block_barrier.arrived;
  block_barrier.votes += vote;
  const u64 round = block_barrier.round;
  release_block_if_complete();
  sleep_on(block_barrier.round, round, "__syncthreads");
  return block_barrier.result;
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
    NamedBarrier& barrier = named_barriers[first.name];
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
  if (wait) sleep_on(named_barriers[name].round, own.round, "a named barrier");
}

void barrier_initialize(void* address, int arrivals) {
  check_shared("mbarrier", address, 8, 8);
  if (arrivals < 1 || arrivals >= kBarrierLimit) fail("an mbarrier cannot count %d arrivals", arrivals);
  *static_cast<u64*>(address) = kBarrierTag + memory_barriers.size();
  memory_barriers.push_back({0, 0, arrivals, arrivals});
}

void barrier_arrive(void* address, int expected_bytes) {
  MemoryBarrier& barrier = find(address);
  if (expected_bytes < 0 || expected_bytes >= kBarrierLimit) fail("an mbarrier cannot expect %d bytes", expected_bytes);
  if (!barrier.missing_arrivals) fail("an arrival at an mbarrier whose phase has all its arrivals and is not complete");
  barrier.missing_bytes += expected_bytes;
  --barrier.missing_arrivals;
  advance_if_complete(barrier);
  if (!barrier.missing_arrivals) wake(barrier.events);
}

void barrier_attach(void* address, const Load& load) {
  MemoryBarrier& barrier = find(address);
  barrier.loads.push_back(load);
  wake(barrier.events);
}

void barrier_wait(void* address, unsigned parity) {
  MemoryBarrier& barrier = find(address);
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
