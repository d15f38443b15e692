// How the model stream and the lane, a host thread, talk during a decode round. Both sides compile this file.
//
// The mailbox lies in mapped host memory, and is a ring with an exchange for each layer. In a round, for each layer:
//   1. the stream writes its request: the picks, and how many distinct ones its own slot table lacks;
//   2. the lane records them. If any is not resident it replies with a move for each;
//   3. the stream waits for those moves, makes them, and updates its table.
// Within a round only replies change the table, and the lane sees requests in order, so both agree on what is a miss.
//
// There is no flag and no fence, each of which would cost a trip over PCIe. Every word of a request and of a reply is
// UNWRITTEN when a round starts, and gets one value in it, so a reader just waits for each word that it needs.
//
// The lane issues no GPU work. CUDA maps many streams onto few hardware queues, so a copy that it issued could be
// queued behind the very kernel that waits for it.
#pragma once

constexpr int MAX_PICKS = 384;  // of one layer in one round
constexpr long long NOWHERE = -1;
constexpr int UNWRITTEN = -2;

enum MoveKind : int {
  LOAD,        // host slot `other` to `gpu`
  SWAP,        // the same, while `evicted`, which has no host copy, goes the other way
  WRITE_BACK,  // `gpu` to host slot `other`
  RELOCATE,    // `gpu` to GPU slot `other`
};

// Slots go by their byte offset in their arena, and experts by layer x experts + number.
struct Move {
  long long gpu, other, bytes;
  int kind, expert;
  int evicted;  // the expert that lost the slot `gpu`, or -1
  int padding;
};

constexpr int MOVE_WORDS = sizeof(Move) / sizeof(long long);  // none of which can equal UNWRITTEN

enum Failure : int { HEALTHY, NO_REPLY, NO_REQUEST, BAD_REQUEST };

struct alignas(128) Exchange {
  int pick_count, miss_count;
  int picks[MAX_PICKS];
  alignas(128) long long reply[MAX_PICKS * MOVE_WORDS];
  long long asked, answered, copied;  // after a miss, the stream's clock in nanoseconds; read after the round
};

// The mailbox's header. An Exchange for each layer follows it in memory.
struct alignas(128) Mailbox {
  int failure;  // never cleared: once it is set, nobody waits, and no result of the round is used
};
