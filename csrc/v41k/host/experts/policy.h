// The eviction policy: it scores which experts should be resident. It sees only picks, so a trace replays it exactly.
//
// A score has two parts. *Recent use* counts the rounds that picked the expert, and fades within a reply or two.
// *Habit* is the share of a much longer past in which the expert was in recent use. It is capped at the worth of two
// uses, so it ranks the experts that are idle now, and never shields a past subject's favourites from the present's.
#pragma once

#include <vector>

class Policy {
 public:
  Policy(int layers, int experts);

  // Starts from a profile: `scores` [layers, experts], as an earlier `scores()` gave them.
  void seed(const float* scores);

  // Learns from a decode round's picks in one layer.
  void observe_round(int layer, const int* picks, int count);

  // Learns from one layer's picks for a prompt's last tokens, which predict the reply. It sees no other prefill picks.
  void observe_prompt(int layer, const int* picks, int count);

  // Indexed by layer x experts + number. The expert with the lowest score is evicted first.
  const std::vector<float>& scores() const { return scores_; }

  // Equal scores go by the expert's number before its layer, so that an empty profile spreads evenly over the layers.
  bool colder(int a, int b) const {
    return scores_[a] != scores_[b] ? scores_[a] < scores_[b] : tie_places_[a] > tie_places_[b];
  }

  // The layer's experts, from the coldest up. With these a miss need not look at every expert of a size class.
  const int* ranking(int layer) const { return &rankings_[layer * experts_]; }

 private:
  void add_use(int id);
  void rank(int layer);
  void adjust_ranking(int layer);

  int experts_;
  std::vector<float> recent_, habit_, scores_;
  std::vector<int> tie_places_, rankings_;
};
