// The model stream's side of lane_protocol.h. Addresses are of mapped host memory, which is only accessed as volatile.
#include "clock.cuh"
#include "lane_protocol.h"

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 8;  // loads for each thread: a read over PCIe takes microseconds
static_assert(MAX_PICKS <= THREADS);

DEVICE volatile Exchange* exchange_of(int64_t mailbox, int layer) {
  return reinterpret_cast<volatile Exchange*>(mailbox + sizeof(Mailbox)) + layer;
}

// One block. `table` [layers, experts] holds each expert's slot; `arrived` [experts] is cleared for fetch_experts.
KERNEL(publish_picks, THREADS, 1)(const int* __restrict__ picks, int count, int layer, int experts, int64_t mailbox,
                                  const int64_t* table, uint32_t* rounds, int* missed, int64_t* arrived) {
  volatile Exchange* exchange = exchange_of(mailbox, layer);
  bool missing = false;
  if (threadIdx.x < count) {
    const int expert = picks[threadIdx.x];
    exchange->picks[threadIdx.x] = expert;
    missing = table[layer * experts + expert] == NOWHERE;
    if (threadIdx.x == 0) exchange->pick_count = count;
    __threadfence_system();
  }
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) arrived[expert] = NOWHERE;
  missing = __syncthreads_or(missing);
  if (threadIdx.x == 0) {
    *missed = missing;
    exchange->request_round = ++rounds[layer];
  }
}

DEVICE bool await_reply(volatile Mailbox* mailbox, volatile Exchange* exchange, uint32_t round, int64_t patience) {
  const int64_t start = nanoseconds();
  while (exchange->reply_round != round) {
    if (mailbox->failure != HEALTHY) return false;
    // A long pause between the two looks, as when the GPU runs another process, is not the lane's fault.
    if (nanoseconds() - start > patience && exchange->reply_round != round) {
      mailbox->failure = NO_REPLY;
      return false;
    }
  }
  __threadfence_system();  // the plan is read after its flag
  return true;
}

// Every block waits for the reply by itself and takes a share of each move, so none depends on another.
KERNEL(fetch_experts, THREADS, 1)(int layer, int experts, int64_t mailbox, int64_t patience_nanoseconds,
                                  const uint32_t* rounds, const int* missed, uint8_t* arena, int64_t host_arena,
                                  int64_t* table, int64_t* arrived) {
  __shared__ Move moves[MAX_PICKS];
  __shared__ int move_count;
  if (!*missed) return;
  volatile Exchange* exchange = exchange_of(mailbox, layer);
  if (threadIdx.x == 0) {
    const bool replied =
        await_reply(reinterpret_cast<volatile Mailbox*>(mailbox), exchange, rounds[layer], patience_nanoseconds);
    move_count = replied ? exchange->move_count : 0;
  }
  __syncthreads();
  for (int word = threadIdx.x; word < move_count * static_cast<int>(sizeof(Move) / sizeof(int)); word += THREADS) {
    reinterpret_cast<int*>(moves)[word] = reinterpret_cast<volatile int*>(exchange->moves)[word];
  }
  __syncthreads();

  for (int index = 0; index < move_count; ++index) {
    const Move move = moves[index];
    int64_t* slot = reinterpret_cast<int64_t*>(arena + move.gpu);
    volatile int64_t* home = reinterpret_cast<volatile int64_t*>(host_arena + move.other);
    const int words = static_cast<int>(move.bytes / sizeof(int64_t));
    for (int first = blockIdx.x * THREADS * IN_FLIGHT + threadIdx.x; first < words;
         first += gridDim.x * THREADS * IN_FLIGHT) {
      int64_t incoming[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (first + i * THREADS < words) incoming[i] = home[first + i * THREADS];
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const int word = first + i * THREADS;
        if (word >= words) break;
        if (move.kind == SWAP) home[word] = slot[word];
        slot[word] = incoming[i];
      }
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      if (move.evicted >= 0) table[move.evicted] = NOWHERE;
      table[move.expert] = arrived[move.expert - layer * experts] = move.gpu;
    }
  }
}
