// Shared memory, and the checks of every access. g++'s sanitizer options make a kernel call the hooks at the end.
#include <link.h>

#include "runtime.h"

namespace emulator {
namespace {

// Margins, so that an access just outside shared memory is reported as that.
alignas(1024) u8 shared_storage[(kMaxClusterBlocks + 2) * kSharedWindow];

// For each 16 bytes of shared memory, who wrote it last and when. Time counts the fences of all threads.
struct Write {
  u32 thread;
  u64 time;
};
Write writes[kMaxClusterBlocks * kSharedWindow / 16];
u64 now = 1, last_fence[kMaxThreads];

// The kernel's own constants and `__device__` variables.
Range image;

bool contains(u64 start, u64 size, const void* address, u64 bytes) {
  return u64(address) - start <= size && bytes <= size - (u64(address) - start);
}

Write* last_write(const void* shared) { return &writes[(static_cast<const u8*>(shared) - window_of(0)) / 16]; }

bool on_stack(const void* address) { return u64(address) - u64(stacks) < kMaxThreads * kStackBytes; }

void check_alignment(const char* name, const void* address, int alignment) {
  if (u64(address) & (alignment - 1)) fail("misaligned %s: %p is no multiple of %d", name, address, alignment);
}

__attribute__((noinline)) void check_access(const void* address, long bytes, bool write) {
  if (contains(u64(shared_storage), sizeof shared_storage, address, 1)) {
    check_shared(write ? "store" : "load", address, bytes, 1);
    if (write) note_shared_write(address, bytes);
  } else if (!contains(image.start, image.bytes, address, bytes)) {
    check_global(write ? "store" : "load", address, bytes, 1, write);
  }
}

int find_image(dl_phdr_info* object, size_t, void*) {
  if (object->dlpi_addr != image.start) return 0;
  for (int index = 0; index < object->dlpi_phnum; ++index) {
    const auto& segment = object->dlpi_phdr[index];
    if (segment.p_type == PT_LOAD) image.bytes = segment.p_vaddr + segment.p_memsz;
  }
  return 1;
}

}  // namespace

u8* shared_window;

u8* window_of(u32 rank) { return shared_storage + (1 + rank) * kSharedWindow; }

u8* place_in_block(const char* name, u32 rank, const void* shared) {
  if (rank >= launch.cluster_blocks) fail("%s reaches block %d of a cluster of %u", name, rank, launch.cluster_blocks);
  if (has_ended(rank)) fail("%s reaches block %u of the cluster, which has ended", name, rank);
  return window_of(rank) + window_offset(shared);
}

void begin_launch_memory() {
  image.start = kernel_image(reinterpret_cast<void*>(launch.entry));
  dl_iterate_phdr(find_image, nullptr);
}

void begin_cluster_memory() {
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) poison(window_of(rank) + kSharedOrigin, launch.shared_bytes);
  for (u32 thread = 0; thread < thread_numbers(); ++thread) last_fence[thread] = now;
}

void* shared_base() { return shared_window + kSharedOrigin; }

unsigned shared_address(const void* pointer) {
  if (!contains(u64(shared_storage), sizeof shared_storage, pointer, 1)) fail("%p is not in shared memory", pointer);
  return window_offset(pointer) + (current_rank << 24);
}

void check_shared(const char* name, const void* address, long bytes, int alignment) {
  if (!contains(u64(shared_base()), launch.shared_bytes, address, bytes)) {
    fail("out-of-bounds shared %s: %ld bytes at offset %ld of %u", name, bytes, u64(address) - u64(shared_base()),
         launch.shared_bytes);
  }
  check_alignment(name, address, alignment);
}

void check_global(const char* name, const void* address, long bytes, int alignment, bool write) {
  check_alignment(name, address, alignment);
  const Range *const begin = launch.ranges, *const end = begin + launch.range_count;
  for (const Range* range = begin; range != end; ++range) {
    if (!contains(range->start, range->bytes, address, bytes)) continue;
    if (write && !range->writable) fail("global %s to a read-only array of %lu bytes", name, range->bytes);
    return;
  }
  auto distance = [&](const Range* range) { return __builtin_labs(u64(address) - range->start - range->bytes / 2); };
  const Range* nearest = begin;
  for (const Range* range = begin; range != end; ++range) {
    if (distance(range) - long(range->bytes / 2) < distance(nearest) - long(nearest->bytes / 2)) nearest = range;
  }
  fail("out-of-bounds global %s: %ld bytes at %p, offset %ld of the nearest array, which has %lu bytes", name, bytes,
       address, u64(address) - nearest->start, nearest->bytes);
}

void poison(void* shared, long bytes) {
  memset(shared, kPoison, bytes);
  memset(last_write(shared), 0, (bytes + 15) / 16 * sizeof(Write));
}

void note_shared_write(const void* address, long bytes) {
  const u32 first = static_cast<const u8*>(address) - window_of(0);
  for (u32 chunk = first / 16; chunk * 16 < first + bytes; ++chunk) {
    writes[chunk] = {current_thread, now};
  }
}

void fence_async_proxy() { last_fence[current_thread] = ++now; }

// Either the writer or the reader must have fenced since.
void check_fenced(const char* name, u32 address) {
  const Write& write = *last_write(shared_window + address);
  if (write.time >= last_fence[write.thread] && write.time >= last_fence[current_thread]) {
    fail("%s reads shared offset %u, which thread %u wrote with no fence_async_proxy since", name,
         address - kSharedOrigin, write.thread - current_rank * kBlockStride);
  }
}

#pragma GCC visibility push(default)
extern "C" {

void __asan_loadN_noabort(const void* address, long bytes) {
  if (!on_stack(address)) check_access(address, bytes, false);
}
void __asan_storeN_noabort(const void* address, long bytes) {
  if (!on_stack(address)) check_access(address, bytes, true);
}

#define SIZED_HOOKS(bytes)                                       \
  void __asan_load##bytes##_noabort(const void* address) {       \
    if (!on_stack(address)) check_access(address, bytes, false); \
  }                                                              \
  void __asan_store##bytes##_noabort(const void* address) {      \
    if (!on_stack(address)) check_access(address, bytes, true);  \
  }
SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)

void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1_abort(const void*, const void* address) {
  fail("misaligned access at %p", address);
}

// The GPU and the host disagree about its result.
void __ubsan_handle_shift_out_of_bounds_abort(const void*, long, long count) { fail("a shift by %d bits", int(count)); }
}
#pragma GCC visibility pop

}  // namespace emulator
