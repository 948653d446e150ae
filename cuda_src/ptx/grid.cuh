// From Hopper on, a kernel may start before the one ahead of it in the stream has ended; see `Program.starts_early`.
#pragma once

#include "ptx/types.cuh"

// Waits until the kernel ahead has ended, and lets the next one start. No global memory may be touched before this.
DEVICE void take_turn_in_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
