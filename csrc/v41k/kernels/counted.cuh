// Straight-line code for each of a few sizes. A branch between two products keeps their loads from overlapping.
#pragma once

#include "common.cuh"

template <int VALUE>
struct Count {
  static constexpr int value = VALUE;
};

// Calls `run(Count<count>)`, for a `count` from 1 to MOST.
template <int MOST, class Run>
DEVICE void with_count(int count, Run run) {
  if constexpr (MOST > 1) {
    if (count < MOST) return with_count<MOST - 1>(count, run);
  }
  run(Count<MOST>{});
}

// Returns `value`, and makes the compiler keep it in a register instead of recomputing it in each turn of a loop. The
// whole warp calls this.
DEVICE int held(int value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

// Marks `value` as the same in all lanes, so that the compiler knows that a branch on it does not diverge.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
