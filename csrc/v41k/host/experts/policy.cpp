#include "policy.h"

#include <algorithm>

namespace {

constexpr float DECAY_PER_ROUND = 0.998f;
constexpr float FORGOTTEN = 1e-20f;  // above the subnormals, which are slow

}  // namespace

Policy::Policy(int layers, int experts) : experts_(experts), scores_(static_cast<size_t>(layers) * experts) {}

void Policy::seed(const float* scores) { std::copy_n(scores, scores_.size(), scores_.begin()); }

void Policy::observe_round(int layer, const int* picks, int count) {
  float* own = &scores_[layer * experts_];
  for (int expert = 0; expert < experts_; ++expert) own[expert] = std::max(own[expert] * DECAY_PER_ROUND, FORGOTTEN);
  observe_prompt(layer, picks, count);
}

void Policy::observe_prompt(int layer, const int* picks, int count) {
  for (int pick = 0; pick < count; ++pick) scores_[layer * experts_ + picks[pick]] += 1.0f;
}
