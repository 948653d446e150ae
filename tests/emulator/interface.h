// What the runtime offers to builtins.h and to the twins in ptx/.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

struct Index {
  unsigned x, y, z;
};

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

// Ends the launch. Python raises the message, with the current thread and its place in the source.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// These never change within a fiber.
__attribute__((const)) unsigned thread_index();
__attribute__((const)) unsigned block_index();
__attribute__((const)) unsigned block_in_cluster();
__attribute__((const)) unsigned block_threads();
__attribute__((const)) unsigned grid_blocks();

// Waits until all 32 lanes have come with the same `name`, then runs `operation` once on their `operands`.
void collective(const char* name, void* operands = nullptr, void (*operation)(void* const* lanes) = nullptr);
unsigned ballot(const char* name, unsigned mask, bool vote);
unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane);

// Returns the number of true votes.
int synchronize_block(bool vote);
void synchronize_cluster();
void named_barrier(int name, int threads, bool wait);
void barrier_initialize(void* barrier, int arrivals);
void barrier_arrive(void* barrier, int expected_bytes, unsigned rank = block_in_cluster());
void barrier_wait(void* barrier, unsigned parity);

__attribute__((const)) void* shared_base();
unsigned shared_address(const void* pointer);
void check_shared(const char* name, const void* address, long bytes, int alignment);
void check_global(const char* name, const void* address, long bytes, int alignment, bool write);
void fence_async_proxy();

enum Queue { kCpAsync, kBulk };
void commit(Queue queue);
void wait(Queue queue, int pending);
// Reads `read_bytes`, and fills the rest with zeros.
void cp_async(void* shared, const void* global, int bytes, int read_bytes);
void tma_load(void* shared, const void* map, void* barrier, const int (&corner)[5]);
void bulk_load(void* shared, const void* global, int bytes, void* barrier);
void bulk_copy_to_block(unsigned rank, const void* shared, int bytes, void* barrier);
void store_in_block(unsigned rank, int* place, int value, void* barrier);
void tma_store(const void* shared, const void* map, const int (&corner)[5]);
void bulk_add(float* global, const float* shared, int bytes);

void mma(bool bfloat, float* d, const unsigned* a, unsigned b0, unsigned b1);
void mma_tf32(float* d, const unsigned* a, unsigned b0, unsigned b1);
void load_matrices(unsigned* matrices, int count, const void* row, bool transpose);
void store_matrices(void* row, const unsigned* matrices, int count, bool transpose);

// One thread's view of a wgmma. `a_registers` is null if A is in shared memory.
struct Product {
  float* d;
  const unsigned* a_registers;
  unsigned long long a, b;
  int columns;
  bool bfloat, transpose_a, transpose_b, accumulate;
};
void wgmma(const Product& product);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
#pragma GCC visibility pop
