// A first pass condenses `key_range` and `mask` block by block, so that tiles with nothing visible can be skipped.
#pragma once

#include "ptx/types.cuh"

constexpr int kSummaryBlock = 64;  // queries, and keys

enum Coverage : u8 { kSomeVisible = 1, kSomeHidden = 2 };
