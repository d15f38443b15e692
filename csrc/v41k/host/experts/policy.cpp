#include "policy.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace {

const float RECENT_KEPT = std::exp2(-1.0f / 64);  // decay per round: half-lives of 64 and 1,024 rounds
const float HABIT_KEPT = std::exp2(-1.0f / 1024);
constexpr float RECENT_KEPT_BY_PROMPT = 0.25f;  // a prompt may change the subject, and its own picks say more
constexpr float FULL_HABIT = 2.0f;
constexpr float FORGOTTEN = 1e-20f;  // above the subnormals, which are slow

float faded(float value, float kept) { return value < FORGOTTEN ? 0.0f : value * kept; }

}  // namespace

Policy::Policy(int layers, int experts)
    : experts_(experts), recent_(static_cast<size_t>(layers) * experts), habit_(recent_), scores_(recent_) {
  for (int id = 0; id < layers * experts; ++id) {
    tie_places_.push_back(id % experts * layers + id / experts);
    rankings_.push_back(id);
  }
  for (int layer = 0; layer < layers; ++layer) rank(layer);
}

// A profile holds only each score's total. A low one is taken as nearly all habit, a high one as nearly all recent use.
void Policy::seed(const float* scores) {
  for (size_t id = 0; id < scores_.size(); ++id) {
    scores_[id] = scores[id];
    habit_[id] = scores[id] / (1 + scores[id] / FULL_HABIT);
    recent_[id] = scores[id] - habit_[id];
  }
  for (size_t layer = 0; layer < scores_.size() / experts_; ++layer) rank(layer);
}

void Policy::observe_round(int layer, const int* picks, int count) {
  const int first = layer * experts_;
  for (int id = first; id < first + experts_; ++id) {
    recent_[id] = faded(recent_[id], RECENT_KEPT);
    habit_[id] = faded(habit_[id], HABIT_KEPT) + (1 - HABIT_KEPT) * FULL_HABIT * std::min(recent_[id], 1.0f);
    scores_[id] = recent_[id] + habit_[id];
  }
  // An expert misses at most once a round, however many rows pick it, so it counts once.
  for (const int* pick = picks; pick < picks + count; ++pick) {
    if (std::find(picks, pick, *pick) == pick) add_use(first + *pick);
  }
  adjust_ranking(layer);
}

void Policy::observe_prompt(int layer, const int* picks, int count) {
  const int first = layer * experts_;
  for (int id = first; id < first + experts_; ++id) {
    recent_[id] = faded(recent_[id], RECENT_KEPT_BY_PROMPT);
    scores_[id] = recent_[id] + habit_[id];
  }
  for (int pick = 0; pick < count; ++pick) add_use(first + picks[pick]);
  rank(layer);
}

void Policy::add_use(int id) {
  recent_[id] += 1;
  scores_[id] = recent_[id] + habit_[id];
}

void Policy::rank(int layer) {
  int* ids = &rankings_[layer * experts_];
  std::sort(ids, ids + experts_, [&](int a, int b) { return colder(a, b); });
}

// Restores the layer's order by an insertion sort from the hot end: a round moves few experts far, and those upwards.
void Policy::adjust_ranking(int layer) {
  int *const ids = &rankings_[layer * experts_], *const end = ids + experts_;
  for (int* sorted = end - 1; sorted > ids; --sorted) {
    const int id = sorted[-1];
    int* place = sorted;
    for (; place < end && colder(*place, id); ++place) place[-1] = *place;
    place[-1] = id;
  }
}
