// How the model stream and the lane, a host thread, talk during a decode round. Both sides compile this file.
//
// The mailbox lies in mapped host memory, and is a ring with an exchange for each layer. In round r, for each layer:
//   1. the stream writes the layer's picks, then request_round = r;
//   2. the lane records them. If any is not resident it writes a plan, then reply_round = r;
//   3. if the stream's own slot table lacks a pick, it waits for that reply, makes the moves, and updates the table.
// Within a round only replies change the table, and the lane sees requests in order, so both agree on what is a miss.
// A round starts only after the lane has read the whole of the last one, so no exchange is overwritten unread.
//
// The lane issues no GPU work. CUDA maps many streams onto few hardware queues, so a copy that it issued could be
// queued behind the very kernel that waits for it.
#pragma once

constexpr int MAX_PICKS = 192;  // of one layer in one round
constexpr long long NOWHERE = -1;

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
  int evicted;  // who lost the slot `gpu`, or -1
  int padding;
};

enum Failure : int { HEALTHY, NO_REPLY, NO_REQUEST, BAD_REQUEST };

struct alignas(128) Exchange {
  unsigned request_round;
  int pick_count;
  int picks[MAX_PICKS];
  alignas(128) unsigned reply_round;
  int move_count;
  Move moves[MAX_PICKS];
};

// The exchanges follow.
struct alignas(128) Mailbox {
  int failure;  // never cleared: once it is set, nobody waits, and no result of the round is used
};
