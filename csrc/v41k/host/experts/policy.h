// Which experts deserve to be resident. It sees only picks, so a trace replays it exactly.
#pragma once

#include <vector>

class Policy {
 public:
  Policy(int layers, int experts);

  // Starts from a profile: `scores` [layers, experts], as an earlier `scores()` gave them.
  void seed(const float* scores);

  // A decode round's picks in one layer. Layer 0 starts a round.
  void observe_round(int layer, const int* picks, int count);

  // The picks of a prompt's last tokens in one layer, which predict the reply. The rest of a prefill is never shown.
  void observe_prompt(int layer, const int* picks, int count);

  // By layer x experts + number. The lowest is the first to go.
  const std::vector<float>& scores() const { return scores_; }

 private:
  int experts_;
  std::vector<float> scores_;
};
