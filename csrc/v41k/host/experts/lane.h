// The host's side of lane_protocol.h: a thread that answers a round's requests from the placement.
//
// Between `start_round` and `finish_round` the placement is the thread's, and otherwise the caller's.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "placement.h"

using Clock = std::chrono::steady_clock;

template <class T>
T acquire(const T& flag) { return __atomic_load_n(&flag, __ATOMIC_ACQUIRE); }

template <class T>
void release(T& flag, T value) { __atomic_store_n(&flag, value, __ATOMIC_RELEASE); }

template <class Word>
bool all_written(const Word* words, int count) {
  return std::all_of(words, words + count, [](const Word& word) { return acquire(word) != UNWRITTEN; });
}

inline int64_t nanoseconds_since(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

inline Exchange& exchange_of(Mailbox& mailbox, int layer) { return reinterpret_cast<Exchange*>(&mailbox + 1)[layer]; }

// A wait polls eagerly at first, and then with naps that grow.
struct Polling {
  Clock::duration eager;  // how long the eager part lasts
  Clock::duration nap;    // between eager polls. Zero spins; sched_yield would still use up a cgroup's CPU quota
};

// Polls until `done`. Gives up after `timeout`.
template <class Done>
bool poll(Polling polling, Clock::duration timeout, Done done) {
  constexpr std::chrono::microseconds SHORTEST_NAP{200}, LONGEST_NAP{5000};
  for (const Clock::time_point start = Clock::now(); !done();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > timeout) return done();
    const Clock::duration overdue = waited - polling.eager;
    if (overdue.count() > 0)
      std::this_thread::sleep_for(std::clamp<Clock::duration>(overdue / 4, SHORTEST_NAP, LONGEST_NAP));
    else if (polling.nap.count() > 0)
      std::this_thread::sleep_for(polling.nap);
  }
  return true;
}

struct LaneCounters {
  int64_t replies, nanoseconds;  // from seeing a request that misses to answering it
  int64_t wait_nanoseconds, copy_nanoseconds;  // the stream's time waiting for replies and making moves
};

class Lane {
 public:
  // `mailbox` is zeroed, and has room for an exchange a layer. The thread awaits each request with `polling`, and if
  // that spins, the next round too.
  Lane(Placement& placement, Mailbox& mailbox, Polling polling);
  ~Lane() { stop(); }

  // Call before the stream gets the round, and after Placement::start_loads. While the round is being launched, the
  // thread plans up to `most_write_backs`.
  void start_round(int most_write_backs);

  // Returns the planned write-backs, which the caller must carry out. A round fails unless they have been taken.
  std::vector<Move> take_write_backs(Clock::duration timeout);

  // Call once the stream has run the round. Afterwards the thread is idle, even if the round failed.
  Failure finish_round(Clock::duration timeout);

  void stop();
  const LaneCounters& counters() const { return counters_; }

 private:
  void run();
  void await_round();
  void plan_write_backs();
  void serve_round();
  void answer(int layer, Exchange& exchange);

  Placement& placement_;
  Mailbox& mailbox_;
  const Polling polling_;
  LaneCounters counters_{};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<unsigned> started_{0};
  unsigned finished_ = 0;
  int most_write_backs_ = 0;
  std::optional<std::vector<Move>> write_backs_;  // once planned, and until taken
  bool write_backs_taken_ = false;
  bool open_ = false;  // between start_round and finish_round
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};
