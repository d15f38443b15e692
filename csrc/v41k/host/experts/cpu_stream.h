// The model stream's side of lane_protocol.h for a model that runs on the CPU: what lane.cu does on a GPU.
#pragma once

#include <algorithm>
#include <cstring>

#include "lane.h"

// Makes the picks resident and enters their slots in `table` [layers, experts], unless the lane has failed.
inline void fetch_experts(Mailbox& mailbox, int layer, int experts, const int* picks, int count,
                          Clock::duration timeout, char* arena, char* host_arena, int64_t* table) {
  Exchange& exchange = exchange_of(mailbox, layer);
  int misses = 0;
  for (const int* pick = picks; pick < picks + count; ++pick) {
    release(exchange.picks[pick - picks], *pick);
    misses += table[layer * experts + *pick] == NOWHERE && std::find(picks, pick, *pick) == pick;
  }
  release(exchange.pick_count, count);
  release(exchange.miss_count, misses);

  exchange.asked = nanoseconds_since({});
  const auto failed = [&] { return acquire(mailbox.failure) != HEALTHY; };
  if (!poll({}, timeout, [&] { return all_written(exchange.reply, misses * MOVE_WORDS) || failed(); })) {
    release<int>(mailbox.failure, NO_REPLY);
  }
  if (failed()) return;
  exchange.answered = nanoseconds_since({});
  for (int index = 0; index < misses; ++index) {
    Move move;
    std::memcpy(&move, exchange.reply + index * MOVE_WORDS, sizeof move);
    char *slot = arena + move.gpu, *home = host_arena + move.other;
    if (move.kind == SWAP) std::swap_ranges(slot, slot + move.bytes, home);
    else std::memcpy(slot, home, move.bytes);
    if (move.evicted >= 0) table[move.evicted] = NOWHERE;
    table[move.expert] = move.gpu;
  }
  exchange.copied = nanoseconds_since({});
}
