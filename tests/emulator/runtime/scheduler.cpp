// One fiber per thread, and the order in which they run.
//
// A sweep runs each lane of one warp until it waits. Between sweeps the warp with the highest priority that can run
// takes over. Priorities are random and change rarely, so warps get as far ahead as their barriers allow. So
// do blocks: in two clusters of three, all warps of one block come first.
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <numeric>

#include "runtime.h"

// Saves the registers that a callee must keep, stores the stack pointer, and resumes from another one.
extern "C" void emulator_switch(void** save, void* resume);
#if defined(__x86_64__)
constexpr int kSavedWords = 8, kResumeWord = 6;
asm(R"(.pushsection .text; .globl emulator_switch; .hidden emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");
#elif defined(__aarch64__)
constexpr int kSavedWords = 20, kResumeWord = 1;
asm(R"(.pushsection .text; .globl emulator_switch; .hidden emulator_switch
.p2align 2
emulator_switch:
  stp x29, x30, [sp, -160]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x29, x30, [sp], 160
  ret
.popsection)");
#else
#error "The emulator switches fibers on x86-64 and AArch64 only."
#endif

namespace emulator {

Launch launch;
u8* stacks;
u32 current_thread, current_rank;

namespace {

struct Thread {
  void* stack_pointer;
  const u64* counter;  // the thread can run once this differs from `seen`
  u64 seen;
  const char* reason;  // null once the thread has returned
  void* frame;

  bool ready() const { return *counter != seen; }
};

struct Warp {
  u64 round;
  u32 priority;
  bool leads, giving_way;
  int arrived;
  const char* collective;
  void* operands[32];

  u64 precedence() const { return u64(!giving_way) << 33 | u64(leads) << 32 | priority; }
};

constexpr u64 kZero = 0;
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};

Thread threads[kMaxThreads];
Warp warps[kMaxThreads / 32];
u32 first_block, live_threads[kMaxClusterBlocks], sweep_step, sweep_flip;
bool woken;
volatile sig_atomic_t overdue;
u64 random_state;
void* host_stack_pointer;
sigjmp_buf escape;
char message[16384];
unsigned long message_length;

u32 draw() {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return random_state >> 33;
}

u32 rank_of(u32 warp) { return launch.cluster_blocks > 1 ? 32 * warp / kBlockStride : 0; }

void append_list(const char* format, va_list arguments) {
  message_length += vsnprintf(message + message_length, sizeof message - message_length, format, arguments);
  if (message_length >= sizeof message) message_length = sizeof message - 1;
}

__attribute__((format(printf, 1, 2))) void append(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append_list(format, arguments);
  va_end(arguments);
}

// Offsets into the kernel's shared object, which Python turns into lines of source.
void append_calls(void* frame) {
  for (int depth = 0; depth < 32 && u64(frame) - u64(stacks) < kMaxThreads * kStackBytes; ++depth) {
    void** record = static_cast<void**>(frame);
    if (const u64 image = kernel_image(record[1])) append(" @%lx", u64(record[1]) - image - 1);
    frame = record[0];
  }
}

void append_block(const Thread* block) {
  for (u32 first = 0, end = 1; first < launch.threads; first = end++) {
    const Thread& thread = block[first];
    while (end < launch.threads && block[end].reason == thread.reason && block[end].counter == thread.counter) ++end;
    append("\nthreads %u to %u ", first, end - 1);
    thread.reason ? append("wait at %s", thread.reason) : append("have returned");
    if (thread.reason) append_calls(thread.frame);
  }
}

[[noreturn]] void fail_with_all_threads(const char* problem) {
  for (u32 rank = 0; rank < launch.cluster_blocks; ++rank) {
    append("%s in block %u", rank ? "\nand" : problem, first_block + rank);
    append_block(threads + rank * kBlockStride);
  }
  siglongjmp(escape, 1);
}

bool can_run(u32 warp) {
  for (u32 lane = 0; lane < 32; ++lane) {
    if (threads[32 * warp + lane].ready()) return true;
  }
  return false;
}

u32 choose_warp(u32 previous) {
  if (overdue) fail_with_all_threads("the kernel does not end");
  if (!woken && draw() % 64 && can_run(previous)) return previous;
  woken = false;
  const u32 count = thread_numbers() / 32;
  if (draw() % 8 == 0) warps[draw() % count].priority = draw();
  int best = -1;
  for (u32 warp = 0; warp < count; ++warp) {
    if ((best < 0 || warps[warp].precedence() > warps[best].precedence()) && can_run(warp)) best = warp;
  }
  if (best >= 0 && warps[best].giving_way) {
    // The warps of a warpgroup wait for the same products.
    for (int warp = best & ~3; warp <= (best | 3); ++warp) warps[warp].giving_way = false;
  }
  if (best >= 0) return best;
  for (u32 warp = 0; warp < count; ++warp) {
    if (warps[warp].arrived) fail_with_all_threads("deadlock at a divergent warp collective");
  }
  fail_with_all_threads("deadlock");
}

void run_next(void** save) {
  for (u32 warp = current_thread / 32;;) {
    if (sweep_step == 32) {
      warp = choose_warp(warp);
      current_rank = rank_of(warp);
      shared_window = window_of(current_rank);
      sweep_step = 0;
      sweep_flip = draw() % 2 * 31;
    }
    const u32 next = 32 * warp + (sweep_step++ ^ sweep_flip);
    if (!threads[next].ready()) continue;
    current_thread = next;
    if (save != &threads[next].stack_pointer) emulator_switch(save, threads[next].stack_pointer);
    return;
  }
}

void run_thread() {
  launch.entry(launch.params);
  end_thread_copies();
  end_thread_barriers();
  if (!--live_threads[current_rank]) end_block_barriers();
  if (live_threads[0] || live_threads[1]) sleep_on(kZero, 0, nullptr);
  emulator_switch(&threads[current_thread].stack_pointer, host_stack_pointer);
}

void run_cluster() {
  for (u32 index = 0; index < thread_numbers(); ++index) {
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    void** top = reinterpret_cast<void**>(stacks + (index + 1) * kStackBytes - index % 64 * 320) - kSavedWords;
    memset(top, 0, kSavedWords * sizeof *top);
    top[kResumeWord] = reinterpret_cast<void*>(run_thread);
    const bool exists = index - rank_of(index / 32) * kBlockStride < launch.threads;
    threads[index] = {top, &kZero, exists, "their start", nullptr};
  }
  const u32 leader = launch.cluster_blocks > 1 ? draw() % 3 : 0;
  for (u32 warp = 0; warp < kMaxThreads / 32; ++warp) warps[warp] = {0, draw(), rank_of(warp) == leader};
  begin_cluster_memory();
  begin_cluster_barriers();
  begin_cluster_copies();
  begin_cluster_wgmma();
  for (u32 rank = 0; rank < kMaxClusterBlocks; ++rank) {
    live_threads[rank] = rank < launch.cluster_blocks ? launch.threads : 0;
  }
  current_thread = 0;
  sweep_step = 32;
  woken = true;
  run_next(&host_stack_pointer);
}

void run_grid() {
  const u32 clusters = launch.blocks / launch.cluster_blocks;
  u64 step = draw() % clusters + 1;
  while (std::gcd(step, clusters) != 1) ++step;
  for (u64 index = 0, first = draw(); index < clusters; ++index) {
    first_block = (first + index * step) % clusters * launch.cluster_blocks;
    run_cluster();
  }
}

void on_signal(int number, siginfo_t* info, void* context) {
  // The scheduler reports a hang in full, unless the thread never comes back to it.
  if (number == SIGVTALRM && !overdue) {
    overdue = true;
    return;
  }
  append("block %u, thread %u: ", block_index(), thread_index());
  if (number == SIGVTALRM) {
    append("the kernel does not end");
  } else if (number == SIGFPE) {
    append("integer division by zero");
  } else {
    append("%s at address %p", strsignal(number), info->si_addr);
  }
  const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
  const u64 counter = machine.gregs[REG_RIP], frame = machine.gregs[REG_RBP];
#else
  const u64 counter = machine.pc, frame = machine.regs[29];
#endif
  if (const u64 image = kernel_image(reinterpret_cast<void*>(counter))) append(" @%lx", counter - image);
  append_calls(reinterpret_cast<void*>(frame));
  siglongjmp(escape, 1);
}

// While it lives, faults and a limit on this thread's processor time end the launch and spare the process.
class Supervisor {
 public:
  Supervisor() {
    static char signal_stack[1 << 17];
    const stack_t stack{signal_stack, 0, sizeof signal_stack};
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : kSignals) sigaction(number, &action, &previous_actions_[number]);
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = gettid();
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_);
    const itimerspec limit{{0, 200'000'000}, {launch.seconds, 0}};
    timer_settime(timer_, 0, &limit, nullptr);
  }

  ~Supervisor() {
    timer_delete(timer_);
    for (int number : kSignals) sigaction(number, &previous_actions_[number], nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  stack_t previous_stack_;
  struct sigaction previous_actions_[NSIG];
  timer_t timer_;
};

}  // namespace

unsigned thread_index() { return current_thread - current_rank * kBlockStride; }
unsigned block_index() { return first_block + current_rank; }
unsigned block_in_cluster() { return current_rank; }
unsigned block_threads() { return launch.threads; }
unsigned grid_blocks() { return launch.blocks; }

bool has_ended(u32 rank) { return !live_threads[rank]; }

void fail(const char* format, ...) {
  append("block %u, thread %u: ", block_index(), thread_index());
  va_list arguments;
  va_start(arguments, format);
  append_list(format, arguments);
  va_end(arguments);
  append_calls(__builtin_frame_address(0));
  siglongjmp(escape, 1);
}

u64 kernel_image(const void* address) {
  Dl_info kernel, other;
  dladdr(reinterpret_cast<void*>(launch.entry), &kernel);
  return dladdr(address, &other) && other.dli_fbase == kernel.dli_fbase ? u64(kernel.dli_fbase) : 0;
}

void sleep_on(const u64& counter, u64 seen, const char* reason) {
  Thread& thread = threads[current_thread];
  thread = {nullptr, &counter, seen, reason, __builtin_frame_address(0)};
  run_next(&thread.stack_pointer);
  asm volatile("");  // a tail call would give up the frame that was just recorded
}

void wake(u64& counter) {
  ++counter;
  woken = true;
}

void give_way(const char* reason) {
  warps[current_thread / 32].giving_way = woken = true;
  sleep_on(kZero, 1, reason);
}

void collective(const char* name, void* operands, void (*operation)(void* const*)) {
  Warp& warp = warps[current_thread / 32];
  if (warp.arrived && name != warp.collective && strcmp(name, warp.collective)) {
    fail("divergent warp collective: this lane is at %s, and others are at %s", name, warp.collective);
  }
  warp.collective = name;
  warp.operands[current_thread % 32] = operands;
  const u64 round = warp.round;
  if (++warp.arrived == 32) {
    if (operation) operation(warp.operands);
    warp.arrived = 0;
    ++warp.round;
    sweep_step = 32;  // all lanes go on together, in a new sweep
  }
  sleep_on(warp.round, round, name);
}

// Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* emulator_launch(const Launch* request) {
  if (!stacks) {
    void* memory = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return "no memory for the stacks";
    stacks = static_cast<u8*>(memory);
    for (int index = 0; index < kMaxThreads; ++index) mprotect(stacks + index * kStackBytes, 1, PROT_NONE);
  }
  launch = *request;
  random_state = launch.seed;
  message_length = overdue = 0;
  begin_launch_memory();
  Supervisor supervisor;
  if (sigsetjmp(escape, true)) return message;
  run_grid();
  return nullptr;
}

}  // namespace emulator
