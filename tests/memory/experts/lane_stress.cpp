// Drives the lane as the engine does, with this thread as the model stream. Prints the number of misses.
#include <cstdio>
#include <random>

#include "cpu_stream.h"

constexpr int LAYERS = 5, EXPERTS = 16, PICKS = 4, GPU_SLOTS = 40, HOST_SLOTS = 52, ROUNDS = 600;
constexpr int64_t SLOT = sizeof(int64_t);  // an expert's bytes are its id
constexpr std::chrono::seconds TIMEOUT{30};

struct Mapped {
  Mailbox mailbox;
  Exchange exchanges[LAYERS];
};

int main() {
  PlacementSpec spec{LAYERS, EXPERTS, PICKS, std::vector<int64_t>(LAYERS), {SLOT}, {}, {}};
  for (int slot = 0; slot < GPU_SLOTS; ++slot) spec.gpu_slots.push_back({slot * SLOT, 0});
  for (int slot = 0; slot < HOST_SLOTS; ++slot) spec.host_slots.push_back({slot * SLOT, 0});
  Placement placement(spec, nullptr);
  int64_t gpu[GPU_SLOTS] = {}, host[HOST_SLOTS] = {};
  for (int id = 0; id < LAYERS * EXPERTS; ++id) {
    const int64_t slot = placement.gpu_offsets()[id];
    (slot == NOWHERE ? host[placement.host_offsets()[id] / SLOT] : gpu[slot / SLOT]) = id;
  }
  const auto make = [&](const std::vector<Move>& moves) {
    for (const Move& move : moves) {
      int64_t &slot = gpu[move.gpu / SLOT], &other = (move.kind == RELOCATE ? gpu : host)[move.other / SLOT];
      if (move.kind == LOAD) slot = other;
      else other = slot;
    }
  };

  static Mapped mapped;
  Lane lane(placement, mapped.mailbox, {std::chrono::microseconds(50), {}});
  std::mt19937 random(1);
  for (int round = 0; round < ROUNDS; ++round) {
    if (round % 50 == 0) make(placement.lend(10 * SLOT, LAYERS));
    placement.give_back();
    make(placement.start_loads(2));
    std::vector<int64_t> table = placement.gpu_offsets();
    lane.start_round(2);
    for (int layer = 0; layer < LAYERS; ++layer) {
      int picks[PICKS];
      for (int& pick : picks) pick = random() % EXPERTS;
      fetch_experts(mapped.mailbox, layer, EXPERTS, picks, PICKS, TIMEOUT, reinterpret_cast<char*>(gpu),
                    reinterpret_cast<char*>(host), table.data());
      for (int pick : picks) {
        if (gpu[table[layer * EXPERTS + pick] / SLOT] != layer * EXPERTS + pick) return 1;
      }
    }
    make(lane.take_write_backs(TIMEOUT));
    if (lane.finish_round(TIMEOUT) != HEALTHY || table != placement.gpu_offsets()) return 1;
    placement.finish_background();
  }
  std::printf("%ld\n", static_cast<long>(placement.counters().misses));
}
