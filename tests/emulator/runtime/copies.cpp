// Asynchronous copies. Each poisons its destination when it starts, and happens only when it is waited for.
#include <algorithm>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

struct Copy {
  void* destination;
  const void* source;
  int bytes, read_bytes;
  bool adds;
  long group;
};

struct Copies {
  std::vector<Copy> pending;
  long committed;
} queues[2][kMaxThreads];

// What device.py writes in place of the driver's encoding.
struct TensorMap {
  u64 tag, address, extents[5], strides[4];
  u32 box[5];
};
constexpr u64 kTensorMapTag = 0x70616d726f736e65;
constexpr int kRowBytes = 128;

void enqueue(Queue queue, void* destination, const void* source, int bytes, int read_bytes, bool adds = false) {
  Copies& copies = queues[queue][current_thread];
  copies.pending.push_back({destination, source, bytes, read_bytes, adds, copies.committed});
}

void finish(Queue queue, const Copy& copy) {
  if (queue == kCpAsync) {
    memset(copy.destination, 0, copy.bytes);
    if (copy.read_bytes) memcpy(copy.destination, copy.source, copy.read_bytes);
    note_shared_write(copy.destination, copy.bytes);
  } else if (!copy.adds) {
    memcpy(copy.destination, copy.source, copy.bytes);
  } else {
    for (int index = 0; index < copy.bytes / 4; ++index) {
      static_cast<float*>(copy.destination)[index] += static_cast<const float*>(copy.source)[index];
    }
  }
}

void check_bulk(const char* name, const void* shared, int bytes) {
  if (bytes <= 0 || bytes % 16) fail("%s of %d bytes, which is no positive multiple of 16", name, bytes);
  check_shared(name, shared, bytes, 16);
}

u64 digest_of(const void* shared, int bytes) {
  u64 digest = 0;
  for (int offset = 0; offset < bytes; offset += 16) digest = mix(digest, static_cast<const u8*>(shared) + offset);
  return digest;
}

void land_from_block(const Load& load) {
  if (digest_of(load.source, load.bytes) != load.word) {
    fail("the source of bulk_copy_to_block at shared offset %u changed between the copy's start and this wait",
         window_offset(load.shared) - kSharedOrigin);
  }
  memcpy(load.shared, load.source, load.bytes);
}

// Calls `visit` with the number of each row of the box that lies in the array, its first element there, that
// element's column in the box, and the number of elements.
template <class Visit>
void visit_rows(const Load& load, Visit visit) {
  const auto& map = reinterpret_cast<const TensorMap&>(load.map);
  const long first = std::max(0, load.corner[0]);
  const long count = std::min<long>(map.extents[0], long(load.corner[0]) + map.box[0]) - first;
  for (int row = 0; row < load.bytes / kRowBytes; ++row) {
    u64 address = map.address + 2 * first;
    bool inside = count > 0;
    for (u32 axis = 1, rest = row; axis < 5; rest /= map.box[axis++]) {
      const u64 coordinate = long(load.corner[axis]) + rest % map.box[axis];
      inside &= coordinate < map.extents[axis];
      address += coordinate * map.strides[axis - 1];
    }
    if (inside) visit(row, reinterpret_cast<const u16*>(address), first - load.corner[0], count);
  }
}

void land_box(const Load& load) {
  memset(load.shared, 0, load.bytes);
  const u32 start = window_offset(load.shared);
  visit_rows(load, [&](int row, const u16* source, long column, long count) {
    u16 values[kRowBytes / 2] = {};
    memcpy(values + column, source, 2 * count);
    for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
      memcpy(shared_window + swizzle(start + row * kRowBytes + 16 * chunk), values + 8 * chunk, 16);
    }
  });
}

Load box_of(const char* name, const void* shared, const void* opaque, const int (&corner)[5], bool write) {
  const auto& map = *static_cast<const TensorMap*>(opaque);
  if (map.tag != kTensorMapTag || !map.address) fail("%s with a tensor map that is not filled in", name);
  // The hardware can fault on the base address when a box lies outside the extents.
  check_global(name, reinterpret_cast<const void*>(map.address), 2, 16, false);
  if (corner[0] % 8) fail("misaligned %s: the box starts at column %d, not on a multiple of 16 bytes", name, corner[0]);
  const int bytes = kRowBytes * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  Load load{land_box, static_cast<u8*>(const_cast<void*>(shared)), bytes};
  memcpy(load.map, &map, sizeof map);
  memcpy(load.corner, corner, sizeof corner);
  check_shared(name, shared, bytes, 128);
  visit_rows(load, [&](int, const u16* row, long, long count) { check_global(name, row, 2 * count, 16, write); });
  return load;
}

}  // namespace

void begin_cluster_copies() {
  for (auto& queue : queues) {
    for (u32 thread = 0; thread < thread_numbers(); ++thread) queue[thread].pending.clear();
  }
}

void end_thread_copies() {
  if (!queues[kBulk][current_thread].pending.empty())
    fail("the thread ends while bulk_add or tma_store still reads shared memory");
}

void commit(Queue queue) { ++queues[queue][current_thread].committed; }

void wait(Queue queue, int pending) {
  Copies& copies = queues[queue][current_thread];
  if (queue == kBulk && !copies.pending.empty()) give_way("bulk_wait_read");
  auto copy = copies.pending.begin();
  for (; copy != copies.pending.end() && copy->group < copies.committed - pending; ++copy) finish(queue, *copy);
  copies.pending.erase(copies.pending.begin(), copy);
}

void cp_async(void* shared, const void* global, int bytes, int read_bytes) {
  check_shared("cp_async", shared, bytes, bytes);
  if (read_bytes) check_global("cp_async", global, read_bytes, bytes, false);
  memset(shared, kPoison, bytes);
  enqueue(kCpAsync, shared, global, bytes, read_bytes);
}

void bulk_add(float* global, const float* shared, int bytes) {
  check_bulk("bulk_add", shared, bytes);
  check_global("bulk_add", global, bytes, 16, true);
  for (int offset = 0; offset < bytes; offset += 16) check_fenced("bulk_add", window_offset(shared) + offset);
  enqueue(kBulk, global, shared, bytes, bytes, true);
}

void bulk_load(void* shared, const void* global, int bytes, void* barrier) {
  check_bulk("bulk_load", shared, bytes);
  check_global("bulk_load", global, bytes, 16, false);
  poison(shared, bytes);
  auto land = [](const Load& load) { memcpy(load.shared, load.source, load.bytes); };
  barrier_attach(barrier, {land, static_cast<u8*>(shared), bytes, global});
}

void bulk_copy_to_block(unsigned rank, const void* shared, int bytes, void* barrier) {
  const char* name = "bulk_copy_to_block";
  check_bulk(name, shared, bytes);
  if (rank == current_rank) fail("%s to the block itself", name);
  u8* destination = place_in_block(name, rank, shared);
  for (int offset = 0; offset < bytes; offset += 16) check_fenced(name, window_offset(shared) + offset);
  poison(destination, bytes);
  barrier_attach(barrier, {land_from_block, destination, bytes, shared, digest_of(shared, bytes)}, rank);
}

void store_in_block(unsigned rank, int* place, int value, void* barrier) {
  check_shared("store_in_block", place, sizeof value, sizeof value);
  u8* destination = place_in_block("store_in_block", rank, place);
  memset(destination, kPoison, sizeof value);
  auto land = [](const Load& load) {
    *reinterpret_cast<u32*>(load.shared) = load.word;
    note_shared_write(load.shared, load.bytes);
  };
  barrier_attach(barrier, {land, destination, sizeof value, nullptr, u32(value)}, rank);
}

void tma_load(void* shared, const void* map, void* barrier, const int (&corner)[5]) {
  const Load load = box_of("tma_load", shared, map, corner, false);
  poison(shared, load.bytes);
  barrier_attach(barrier, load);
}

void tma_store(const void* shared, const void* map, const int (&corner)[5]) {
  if (*std::min_element(corner, corner + 5) < 0) fail("tma_store at a negative coordinate");
  visit_rows(box_of("tma_store", shared, map, corner, true), [&](int row, const u16* destination, long, long count) {
    for (int column = 0; column < count; column += 8) {
      const u32 source = swizzle(window_offset(shared) + row * kRowBytes + 2 * column);
      const int bytes = 2 * std::min(count - column, 8L);
      check_fenced("tma_store", source);
      enqueue(kBulk, const_cast<u16*>(destination + column), shared_window + source, bytes, bytes);
    }
  });
}

}  // namespace emulator
