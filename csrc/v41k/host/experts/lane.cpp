#include "lane.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace {

bool holds_request(const Exchange& exchange) {
  const int count = acquire(exchange.pick_count);
  return count != UNWRITTEN && all_written(&exchange.miss_count, 1) &&
         all_written(exchange.picks, std::clamp(count, 0, MAX_PICKS));
}

}  // namespace

Lane::Lane(Placement& placement, Mailbox& mailbox, Polling polling)
    : placement_(placement), mailbox_(mailbox), polling_(polling) {
  for (int layer = 0; layer < placement_.layers(); ++layer) {
    std::fill_n(exchange_of(mailbox_, layer).reply, MAX_PICKS * MOVE_WORDS, UNWRITTEN);
  }
  thread_ = std::thread(&Lane::run, this);
}

void Lane::start_round(int most_write_backs) {
  const std::lock_guard lock(mutex_);
  // A round that was never finished has left words in the mailbox, which would pass for this round's.
  if (open_ && acquire(mailbox_.failure) == HEALTHY) release<int>(mailbox_.failure, NO_REQUEST);
  open_ = true;
  if (acquire(mailbox_.failure) != HEALTHY) return;
  for (int layer = 0; layer < placement_.layers(); ++layer) {
    Exchange& exchange = exchange_of(mailbox_, layer);
    std::fill_n(exchange.reply, exchange.miss_count * MOVE_WORDS, UNWRITTEN);
    std::fill_n(exchange.picks, MAX_PICKS, UNWRITTEN);
    exchange.pick_count = exchange.miss_count = UNWRITTEN;
  }
  most_write_backs_ = most_write_backs;
  write_backs_taken_ = false;
  ++started_;
  changed_.notify_all();
}

std::vector<Move> Lane::take_write_backs(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return write_backs_ || stopping_ || acquire(mailbox_.failure) != HEALTHY; });
  if (!write_backs_) return {};
  write_backs_taken_ = true;
  return *std::exchange(write_backs_, std::nullopt);
}

Failure Lane::finish_round(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  open_ = false;
  const auto idle = [&] { return finished_ == started_; };
  const auto healthy = [&] { return acquire(mailbox_.failure) == HEALTHY; };
  const bool done = healthy() && write_backs_taken_ && changed_.wait_for(lock, timeout, idle);
  if (!done && healthy()) release<int>(mailbox_.failure, NO_REQUEST);
  changed_.wait_for(lock, std::chrono::seconds(1), idle);  // after a failure, a live thread gives up at once
  for (int layer = 0; layer < placement_.layers(); ++layer) {
    const Exchange& exchange = exchange_of(mailbox_, layer);
    if (!healthy() || exchange.miss_count == 0) continue;
    counters_.wait_nanoseconds += exchange.answered - exchange.asked;
    counters_.copy_nanoseconds += exchange.copied - exchange.answered;
  }
  return static_cast<Failure>(acquire(mailbox_.failure));
}

void Lane::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  if (thread_.joinable()) thread_.join();
}

void Lane::run() {
  for (await_round(); !stopping_; await_round()) {
    try {
      plan_write_backs();
      serve_round();
    } catch (const std::exception&) {
      release<int>(mailbox_.failure, BAD_REQUEST);
    }
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
    finished_ = started_;
    changed_.notify_all();
  }
}

// Between a reply's rounds the thread spins, if waits do. Waking it would cost a system call, and might put it on the
// core of its waker, which then waits busily for the GPU.
void Lane::await_round() {
  const auto due = [&] { return stopping_ || finished_ != started_; };
  const Clock::duration spin = polling_.nap.count() > 0 ? Clock::duration::zero() : polling_.eager;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < spin; std::this_thread::yield()) {
    if (due()) return;
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, due);
}

void Lane::plan_write_backs() {
  std::vector<Move> moves = placement_.start_write_backs(most_write_backs_);
  const std::lock_guard lock(mutex_);
  write_backs_ = std::move(moves);
  changed_.notify_all();
}

void Lane::serve_round() {
  const auto abandoned = [&] { return stopping_ || acquire(mailbox_.failure) != HEALTHY; };
  for (int layer = 0; layer < placement_.layers(); ++layer) {
    Exchange& exchange = exchange_of(mailbox_, layer);
    // finish_round bounds this wait. The stream may be held up by another rank, which is not the lane's fault.
    poll(polling_, Clock::duration::max(), [&] { return holds_request(exchange) || abandoned(); });
    if (abandoned()) return;
    answer(layer, exchange);
  }
}

void Lane::answer(int layer, Exchange& exchange) {
  const Clock::time_point start = Clock::now();
  const int count = exchange.pick_count;
  const auto is_expert = [&](int pick) { return pick >= 0 && pick < placement_.experts(); };
  if (count < 0 || count > MAX_PICKS || !std::all_of(exchange.picks, exchange.picks + count, is_expert)) {
    throw std::out_of_range("a request names no expert");
  }
  const std::vector<Move> moves = placement_.route(layer, exchange.picks, count);
  if (static_cast<int>(moves.size()) != exchange.miss_count) throw std::logic_error("the slot tables differ");
  if (moves.empty()) return;
  for (size_t index = 0; index < moves.size() * MOVE_WORDS; ++index) {
    long long word;
    std::memcpy(&word, reinterpret_cast<const char*>(moves.data()) + index * sizeof word, sizeof word);
    release(exchange.reply[index], word);
  }
  ++counters_.replies;
  counters_.nanoseconds += nanoseconds_since(start);
}
