// The model stream's side of lane_protocol.h, in one launch for each layer.
//
// Every block finds the picks and the misses by itself. With no miss the first block writes the request, and that is
// all. Otherwise each writes it, waits for the reply, and takes a share of each move. So no block waits for another.
#include "clock.cuh"
#include "lane_protocol.h"
#include "route.cuh"

constexpr int THREADS = 768;
constexpr int FETCH_BLOCKS = 16;
constexpr int IN_FLIGHT = 4;  // loads for each thread: a read over PCIe takes microseconds
constexpr int64_t USUAL_REPLY_NANOSECONDS = 50000;
static_assert(THREADS == SEQUENCE_ROWS * TOKEN_THREADS && MAX_PICKS <= THREADS);

// `mailbox` and `host_arena` are addresses of mapped host memory. `table` [layers, experts] holds each expert's slot.
struct Store {
  int layer, expert_count;
  int64_t mailbox, timeout_nanoseconds;
  uint8_t* arena;
  int64_t host_arena;
  int64_t* table;
  int* block_counts;  // blocks that have their reply, and blocks that have finished; 0 between launches
};

// One layer's picks, and which of its experts are not resident. It lies in shared memory.
struct Request {
  int picks[MAX_PICKS];
  bool absent[MAX_EXPERTS];
};

// Fills `request.absent`. The threads from `first_thread` on call this.
DEVICE void note_absent(const Store& store, Request& request, int first_thread) {
  for (int expert = threadIdx.x - first_thread; expert < store.expert_count; expert += THREADS - first_thread) {
    request.absent[expert] = store.table[store.layer * store.expert_count + expert] == NOWHERE;
  }
}

// Counts the distinct picks that have no slot. The whole block calls this.
DEVICE int count_misses(const Request& request, int count) {
  const int pick = threadIdx.x;
  bool misses = pick < count && request.absent[request.picks[pick]];
  if (misses) {
#pragma unroll 6
    for (int earlier = 0; earlier < pick; ++earlier) misses &= request.picks[earlier] != request.picks[pick];
  }
  return __syncthreads_count(misses);
}

// Waits for a word of the reply and returns it, or UNWRITTEN if the lane has failed.
DEVICE int64_t await_word(const Store& store, const volatile int64_t* word, int64_t start) {
  volatile Mailbox* mailbox = reinterpret_cast<volatile Mailbox*>(store.mailbox);
  while (true) {
    // The clock is read before the word: a pause, as when the GPU runs another process, is not the lane's fault.
    const int64_t waited = nanoseconds() - start, value = *word;
    if (value != UNWRITTEN) return value;
    if (waited > USUAL_REPLY_NANOSECONDS && mailbox->failure != HEALTHY) return UNWRITTEN;
    if (waited > store.timeout_nanoseconds) {
      mailbox->failure = NO_REPLY;
      return UNWRITTEN;
    }
  }
}

// Loads past every cache: a write-back may have changed a host slot since the GPU last read it.
DEVICE uint4 load_from_host(const uint4* from) {
#ifdef __CUDA_ARCH__
  uint4 value;
  asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
#else
  return *from;
#endif
}

// Copies this block's share of a move.
DEVICE void make_move(const Store& store, const Move& move) {
  uint4* slot = reinterpret_cast<uint4*>(store.arena + move.gpu);
  uint4* home = reinterpret_cast<uint4*>(store.host_arena + move.other);
  const int vectors = static_cast<int>(move.bytes / sizeof(uint4)), stride = gridDim.x * THREADS;
  for (int first = blockIdx.x * THREADS + threadIdx.x; first < vectors; first += IN_FLIGHT * stride) {
    uint4 incoming[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * stride < vectors) incoming[i] = load_from_host(home + first + i * stride);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int vector = first + i * stride;
      if (vector >= vectors) break;
      const uint4 outgoing = move.kind == SWAP ? slot[vector] : zero_vector();
      slot[vector] = incoming[i];
      if (move.kind == SWAP) home[vector] = outgoing;
    }
  }
}

// Sends `request` and makes the reply's moves. The whole block calls this, after a barrier that completes `request`.
template <int MOST_PICKS>
DEVICE void fetch(const Store& store, const Request& request, int count) {
  __shared__ union {
    int64_t words[MOST_PICKS * MOVE_WORDS];
    Move moves[MOST_PICKS];
  } reply;
  volatile Exchange* exchange = reinterpret_cast<volatile Exchange*>(store.mailbox + sizeof(Mailbox)) + store.layer;
  const int misses = count_misses(request, count);
  if (misses > 0 || blockIdx.x == 0) {
    if (threadIdx.x < count) exchange->picks[threadIdx.x] = request.picks[threadIdx.x];
    if (threadIdx.x == 0) exchange->pick_count = count, exchange->miss_count = misses;
  }
  if (misses == 0) return;
  __syncthreads();  // no thread waits before all have written

  const int64_t asked = nanoseconds();
  bool failed = false;
  for (int word = threadIdx.x; word < misses * MOVE_WORDS && !failed; word += THREADS) {
    failed = (reply.words[word] = await_word(store, exchange->reply + word, asked)) == UNWRITTEN;
  }
  const int moves = __syncthreads_or(failed) ? 0 : misses;
  // The first block to get the reply times it, since the others' polls queue behind that block's copy.
  if (threadIdx.x == 0 && atomicAdd(&store.block_counts[0], 1) == 0) {
    exchange->asked = asked;
    exchange->answered = nanoseconds();
  }
  for (int index = 0; index < moves; ++index) make_move(store, Move(reply.moves[index]));
  __syncthreads();

  // The table changes only once every block has read it.
  if (threadIdx.x > 0 || atomicAdd(&store.block_counts[1], 1) < gridDim.x - 1) return;
  store.block_counts[0] = store.block_counts[1] = 0;
  for (int index = 0; index < moves; ++index) {
    const Move& move = reply.moves[index];
    if (move.evicted >= 0) store.table[move.evicted] = NOWHERE;
    store.table[move.expert] = move.gpu;
  }
  exchange->copied = nanoseconds();
}

// `route` for up to SEQUENCE_ROWS tokens, after which their experts are resident.
KERNEL(route_and_fetch, THREADS, 1)(const float* __restrict__ logits, const float* __restrict__ bias, int tokens,
                                    int expert_count, int k, float routed_scale, int* experts, float* weights,
                                    int layer, int64_t mailbox, int64_t timeout_nanoseconds, uint8_t* arena,
                                    int64_t host_arena, int64_t* table, int* block_counts) {
  __shared__ Ranking rankings[SEQUENCE_ROWS];
  __shared__ Request request;
  const Store store{layer, expert_count, mailbox, timeout_nanoseconds, arena, host_arena, table, block_counts};
  const int scored = threadIdx.x / TOKEN_THREADS, token = warp_id();
  if (scored < tokens) score_experts(logits + scored * expert_count, bias, expert_count, rankings[scored]);
  __syncthreads();
  if (token < tokens) {
    const Pick pick = choose_experts(logits + token * expert_count, expert_count, k, routed_scale, rankings[token]);
    const int index = token * k + pick.place;
    if (lane_id() < k) request.picks[index] = pick.expert;
    if (lane_id() < k && blockIdx.x == 0) experts[index] = pick.expert, weights[index] = pick.weight;
  } else if (token >= SEQUENCE_ROWS) {
    note_absent(store, request, SEQUENCE_ROWS * WARP);
  }
  __syncthreads();
  fetch<SEQUENCE_ROWS * WARP>(store, request, tokens * k);
}

// Makes `count` picks resident, after they were routed by another launch or by the reference.
KERNEL(fetch_experts, THREADS, 1)(const int* __restrict__ picks, int count, int expert_count, int layer,
                                  int64_t mailbox, int64_t timeout_nanoseconds, uint8_t* arena, int64_t host_arena,
                                  int64_t* table, int* block_counts) {
  __shared__ Request request;
  const Store store{layer, expert_count, mailbox, timeout_nanoseconds, arena, host_arena, table, block_counts};
  if (threadIdx.x < count) request.picks[threadIdx.x] = picks[threadIdx.x];
  note_absent(store, request, 0);
  __syncthreads();
  fetch<MAX_PICKS>(store, request, count);
}
