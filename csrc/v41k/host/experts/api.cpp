// The C interface, for v41.memory.experts.placement and v41.memory.experts.lane.
#include <string>

#include "cpu_stream.h"

namespace {

thread_local std::string last_error;

// A negative result means that the call failed, for the reason in v41k_experts_error.
template <class Call>
int guarded(Call call) {
  try {
    return call();
  } catch (const std::exception& error) {
    last_error = error.what();
    return -1;
  }
}

// Copies `moves` to `out`, which has room for a move of every expert, and returns their number.
int copied(const std::vector<Move>& moves, Move* out) { return std::copy(moves.begin(), moves.end(), out) - out; }

}  // namespace

extern "C" {

const char* v41k_experts_error() { return last_error.c_str(); }

int v41k_placement_create(int layers, int experts, int round_experts, const int64_t* layer_size_classes,
                          int size_classes, const int64_t* slot_bytes, int gpu_slot_count, const SlotSpec* gpu_slots,
                          int host_slot_count, const SlotSpec* host_slots, const float* profile, Placement** out) {
  return guarded([&] {
    *out = new Placement({layers, experts, round_experts, {layer_size_classes, layer_size_classes + layers},
                          {slot_bytes, slot_bytes + size_classes}, {gpu_slots, gpu_slots + gpu_slot_count},
                          {host_slots, host_slots + host_slot_count}},
                         profile);
    return 0;
  });
}

void v41k_placement_destroy(Placement* placement) { delete placement; }

// These arrays stay at their addresses for the placement's life.
const int64_t* v41k_placement_gpu_offsets(Placement* placement) { return placement->gpu_offsets().data(); }
const int64_t* v41k_placement_host_offsets(Placement* placement) { return placement->host_offsets().data(); }
const float* v41k_placement_scores(Placement* placement) { return placement->scores().data(); }
const PlacementCounters* v41k_placement_counters(Placement* placement) { return &placement->counters(); }

int v41k_placement_route(Placement* placement, int layer, const int* picks, int count, Move* out) {
  return guarded([&] { return copied(placement->route(layer, picks, count), out); });
}

int v41k_placement_end_prompt(Placement* placement, int layer, const int* picks, int count) {
  return guarded([&] { return placement->end_prompt(layer, picks, count), 0; });
}

int v41k_placement_start_background(Placement* placement, int loads, int write_backs, Move* out) {
  return guarded([&] { return copied(placement->start_background(loads, write_backs), out); });
}

int v41k_placement_start_loads(Placement* placement, int loads, Move* out) {
  return guarded([&] { return copied(placement->start_loads(loads), out); });
}

int v41k_placement_finish_background(Placement* placement) {
  return guarded([&] { return placement->finish_background(), 0; });
}

int v41k_placement_lend(Placement* placement, int64_t offset, int idle_layer, Move* out) {
  return guarded([&] { return copied(placement->lend(offset, idle_layer), out); });
}

int v41k_placement_give_back(Placement* placement) {
  return guarded([&] { return placement->give_back(), 0; });
}

void v41k_placement_reseed(Placement* placement, const float* profile) { placement->reseed(profile); }

int v41k_max_picks() { return MAX_PICKS; }
int64_t v41k_mailbox_bytes(int layers) { return sizeof(Mailbox) + layers * sizeof(Exchange); }

int v41k_lane_create(Placement* placement, Mailbox* mailbox, int64_t eager_nanoseconds, int64_t nap_nanoseconds,
                     Lane** out) {
  const Polling polling{std::chrono::nanoseconds(eager_nanoseconds), std::chrono::nanoseconds(nap_nanoseconds)};
  return guarded([&] { return *out = new Lane(*placement, *mailbox, polling), 0; });
}

void v41k_lane_destroy(Lane* lane) { delete lane; }
void v41k_lane_stop(Lane* lane) { lane->stop(); }
void v41k_lane_start_round(Lane* lane, int most_write_backs) { lane->start_round(most_write_backs); }
const LaneCounters* v41k_lane_counters(Lane* lane) { return &lane->counters(); }

// `out` has room for the round's `most_write_backs`.
int v41k_lane_take_write_backs(Lane* lane, int64_t timeout_nanoseconds, Move* out) {
  return guarded([&] { return copied(lane->take_write_backs(std::chrono::nanoseconds(timeout_nanoseconds)), out); });
}

int v41k_lane_finish_round(Lane* lane, int64_t timeout_nanoseconds) {
  return lane->finish_round(std::chrono::nanoseconds(timeout_nanoseconds));
}

// The first `count` picks of each layer in the last round.
void v41k_mailbox_picks(Mailbox* mailbox, int layers, int count, int* out) {
  for (int layer = 0; layer < layers; ++layer)
    std::copy_n(exchange_of(*mailbox, layer).picks, count, out + layer * count);
}

void v41k_fetch_experts(Mailbox* mailbox, int layer, int experts, const int* picks, int count,
                        int64_t timeout_nanoseconds, char* arena, char* host_arena, int64_t* table) {
  fetch_experts(*mailbox, layer, experts, picks, count, std::chrono::nanoseconds(timeout_nanoseconds), arena,
                host_arena, table);
}
}
