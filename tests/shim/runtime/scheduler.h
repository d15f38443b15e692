// What the parts of the runtime share.
#pragma once

#include <cstdint>

#include "simt.h"

namespace simt {

constexpr int MAX_THREADS = 1024;

// The site of a failure that belongs to no one line.
inline const Site NOWHERE{nullptr, 0};

// What a lane brings to a warp collective, and what it takes away.
struct Exchange {
  uint64_t value;
  int source_lane;
  uint64_t result;
};

// Computes a collective for the whole warp, once every lane in `members` has arrived.
using Resolver = void (*)(Exchange* lanes, unsigned members);

struct Collective {
  const char* name;
  Resolver resolve;
  bool pairs_across_lines;  // whether lanes may meet from different places in the source
};

// Waits for the live lanes of `mask` to bring the same collective, and returns this lane's result.
uint64_t meet(const Collective& collective, unsigned mask, uint64_t value, int source_lane, Site site);

// For calls that do not wait, yet must be the same across a warp: the lanes' records are compared when the block ends.
void record_uniform_call(uint64_t fingerprint);

// Runs the block at blockIdx to its end. `seed` picks the order of its threads.
void run_block(void (*kernel)(void**), void** arguments, uint64_t seed);

template <class Visit>
inline void for_each_lane(unsigned mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

}  // namespace simt
