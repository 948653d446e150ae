// What the runtime's files share. One cluster of one launch runs at a time, so its state is global. Without clusters,
// each block is one of its own.
#pragma once

#include <cstdint>
#include <cstring>

#include "../interface.h"

namespace emulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

constexpr int kMaxThreads = 1024;
constexpr int kMaxClusterBlocks = 2;
// The runtime numbers the threads of a whole cluster, and starts each block at a multiple of this.
constexpr int kBlockStride = kMaxThreads / kMaxClusterBlocks;
constexpr u64 kStackBytes = 256 << 10;
// On Hopper the first 1,024 bytes of the shared window are reserved.
constexpr u32 kSharedOrigin = 1024;
constexpr u32 kSharedWindow = 256 << 10;
// NaN in every float type.
constexpr int kPoison = 0xff;

// device.py mirrors these two.
struct Range {
  u64 start, bytes, writable;
};
struct Launch {
  void (*entry)(const void* params);
  const void* params;
  const Range* ranges;
  u32 range_count, blocks, cluster_blocks, threads, shared_bytes, seed, seconds;
};

extern Launch launch;
extern u8* stacks;
extern u8* shared_window;  // the current block's
extern u32 current_thread;
extern u32 current_rank;  // of the block in its cluster

inline u32 thread_numbers() { return (launch.cluster_blocks - 1) * kBlockStride + launch.threads; }
bool has_ended(u32 rank);
u8* window_of(u32 rank);
// `shared_address` without the rank.
inline u32 window_offset(const void* shared) { return static_cast<const u8*>(shared) - shared_window; }
// The same place in another block of the cluster, which must still run.
u8* place_in_block(const char* name, u32 rank, const void* shared);

// Lets other threads run, and returns once `counter` differs from `seen`.
void sleep_on(const u64& counter, u64 seen, const char* reason);
// Changes `counter`, and gives the warps that sleep on it the chance to overtake this one.
void wake(u64& counter);
// Returns once every other warp waits or gives way too: asynchronous work takes as long as it can.
void give_way(const char* reason);
// The address at which the kernel's shared object is loaded, or 0 if `address` is not in that object.
u64 kernel_image(const void* address);

// wgmma and the copy engine see a thread's writes to shared memory only after its fence.
void note_shared_write(const void* address, long bytes);
void check_fenced(const char* name, u32 address);
// The destination of a copy in flight.
void poison(void* shared, long bytes);

// Runs `land` when a thread has to wait for `barrier`.
struct Load {
  void (*land)(const Load&);
  u8* shared;
  int bytes;
  const void* source;
  u64 word;  // the value of a store, or the digest of a source in shared memory
  u64 map[16];
  int corner[5];
};
void barrier_attach(void* barrier, const Load& load, u32 rank = current_rank);

void begin_launch_memory();
void begin_cluster_memory();
void begin_cluster_barriers();
void begin_cluster_copies();
void begin_cluster_wgmma();
void end_thread_barriers();
void end_thread_copies();
void end_block_barriers();

// The 128-byte swizzle, which both the copy engine and wgmma apply to the address itself.
inline u32 swizzle(u32 address) { return address ^ (address >> 3 & 0x70); }

// Adds 16 bytes to a digest.
inline u64 mix(u64 digest, const void* chunk) {
  const u64* words = static_cast<const u64*>(chunk);
  return (digest << 7 | digest >> 57) + words[0] * 0x9e3779b97f4a7c15 + words[1];
}

template <bool kBfloat>
inline float widen(u16 bits) {
  return kBfloat ? __builtin_bit_cast(float, u32(bits) << 16) : float(__builtin_bit_cast(Half, bits));
}

using Floats = float __attribute__((vector_size(32), aligned(4)));

}  // namespace emulator
