#pragma once

#include "ptx/types.cuh"

// Emulated launches never overlap.
DEVICE void take_turn_in_stream() {}
