// The model stream's side of lane_protocol.h for a model that runs on the CPU: what lane.cu does on a GPU.
#pragma once

#include <algorithm>
#include <cstring>

#include "lane.h"

// Returns whether `table` [layers, experts] lacks a pick.
inline bool publish_picks(Mailbox& mailbox, int layer, int experts, const int* picks, int count, const int64_t* table) {
  Exchange& exchange = exchange_of(mailbox, layer);
  std::copy_n(picks, count, exchange.picks);
  exchange.pick_count = count;
  release(exchange.request_round, exchange.request_round + 1);
  return std::any_of(picks, picks + count, [&](int pick) { return table[layer * experts + pick] == NOWHERE; });
}

// Makes the moves of the reply, and notes the new slots in `table` and in `arrived` [experts].
inline void fetch_experts(Mailbox& mailbox, int layer, int experts, Clock::duration patience, char* arena,
                          char* host_arena, int64_t* table, int64_t* arrived) {
  Exchange& exchange = exchange_of(mailbox, layer);
  const auto failed = [&] { return acquire(mailbox.failure) != HEALTHY; };
  if (!poll({}, patience, [&] { return acquire(exchange.reply_round) == exchange.request_round || failed(); })) {
    release<int>(mailbox.failure, NO_REPLY);
  }
  if (failed()) return;
  for (const Move* move = exchange.moves; move < exchange.moves + exchange.move_count; ++move) {
    char *slot = arena + move->gpu, *home = host_arena + move->other;
    if (move->kind == SWAP) std::swap_ranges(slot, slot + move->bytes, home);
    else std::memcpy(slot, home, move->bytes);
    if (move->evicted >= 0) table[move->evicted] = NOWHERE;
    table[move->expert] = arrived[move->expert - layer * experts] = move->gpu;
  }
}
