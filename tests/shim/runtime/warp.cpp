// Shuffles and votes.
#include "scheduler.h"

namespace simt {
namespace {

// What a shuffle reads from a lane that takes no part is undefined on a GPU. Here it is a NaN, or -1.
constexpr uint64_t UNDEFINED = ~uint64_t{0};

void resolve_shuffle(Exchange* lanes, unsigned members) {
  for_each_lane(members, [&](int lane) {
    int source = lanes[lane].source_lane;
    lanes[lane].result = members >> source & 1 ? lanes[source].value : UNDEFINED;
  });
}

void resolve_ballot(Exchange* lanes, unsigned members) {
  unsigned votes = 0;
  for_each_lane(members, [&](int lane) { votes |= lanes[lane].value << lane; });
  for_each_lane(members, [&](int lane) { lanes[lane].result = votes; });
}

void resolve_match(Exchange* lanes, unsigned members) {
  for_each_lane(members, [&](int lane) {
    unsigned equal = 0;
    for_each_lane(members, [&](int other) { equal |= unsigned(lanes[other].value == lanes[lane].value) << other; });
    lanes[lane].result = equal;
  });
}

constexpr Collective SYNC{"__syncwarp", [](Exchange*, unsigned) {}, true};
constexpr Collective SHUFFLE{"a shuffle", resolve_shuffle, false};
constexpr Collective BALLOT{"a vote", resolve_ballot, false};
constexpr Collective MATCH{"__match_any_sync", resolve_match, false};

}  // namespace

void sync_warp(unsigned mask, Site site) { meet(SYNC, mask, 0, 0, site); }

unsigned long long shuffle(unsigned mask, unsigned long long bits, int source_lane, Site site) {
  return meet(SHUFFLE, mask, bits, source_lane, site);
}

unsigned ballot(unsigned mask, bool predicate, Site site) { return meet(BALLOT, mask, predicate, 0, site); }

unsigned match_any(unsigned mask, unsigned long long bits, Site site) { return meet(MATCH, mask, bits, 0, site); }

}  // namespace simt
