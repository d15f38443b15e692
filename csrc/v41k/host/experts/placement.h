// Where each of a rank's experts lies, and the moves that change that. It moves no bytes itself, and has no threads.
//
// An expert has a GPU slot, a host slot or both, always in its layer's size class. One with both is *clean*: evicting
// it is free. Callers make the returned moves before anything reads the slots that they name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include "../../kernels/lane_protocol.h"
#include "policy.h"

struct SlotSpec {
  int64_t offset, size_class;
};

struct PlacementSpec {
  int layers, experts;
  int round_experts;  // the most that a layer can pick in a round; each size class keeps this many slots usable
  std::vector<int64_t> layer_size_classes, slot_bytes;
  std::vector<SlotSpec> gpu_slots, host_slots;
};

struct PlacementCounters {
  int64_t hits, misses, write_backs, swaps, admissions, loaded_bytes, written_bytes;
};

class Placement {
 public:
  // The best experts of `profile`, which may be null, start on the GPU, and the others on the host.
  Placement(const PlacementSpec& spec, const float* profile);

  // Records one layer's picks in a decode round, and returns the moves that make them all resident.
  std::vector<Move> route(int layer, const int* picks, int count);

  // Records the picks of a prompt's last tokens. Those that are not resident are admitted in the background.
  void end_prompt(int layer, const int* picks, int count);

  // Plans, between rounds, up to `loads` and `write_backs` moves that may run beside the next round. They keep the next
  // victims of eviction clean, admit a prompt's experts, and fill empty slots.
  std::vector<Move> start_background(int loads, int write_backs);
  void finish_background();

  // The two halves of start_background, in its order.
  std::vector<Move> start_loads(int loads);
  std::vector<Move> start_write_backs(int write_backs);

  // Empties every GPU slot that starts below `offset`. The coldest experts leave, those from `idle_layer` on first,
  // and others in the way move to their slots. The moves must be made in order.
  std::vector<Move> lend(int64_t offset, int idle_layer);
  void give_back();

  // Replaces the scores, and forgets the last prompt. No expert moves.
  void reseed(const float* profile);

  const std::vector<int64_t>& gpu_offsets() const { return gpu_; }
  const std::vector<int64_t>& host_offsets() const { return host_; }
  const std::vector<float>& scores() const { return policy_.scores(); }
  const PlacementCounters& counters() const { return counters_; }
  int layers() const { return layers_; }
  int experts() const { return experts_; }

 private:
  enum class Transit : uint8_t { NONE, LEAVING, ARRIVING };

  struct SizeClass {
    int64_t slot_bytes = 0;
    std::vector<int> layers;
    std::set<int64_t> free_gpu;
    std::vector<int64_t> lent, free_host;
    int clean_reserve = 0;  // how many of the coldest residents are kept clean
    int transit_limit = 0, in_transit = 0;

    // A round can use neither the slots in transit nor those lent to a paused prefill.
    bool may_start_transit() const { return in_transit + static_cast<int>(lent.size()) < transit_limit; }
  };

  SizeClass& size_class_of(int id) { return size_classes_[layer_size_classes_[id / experts_]]; }
  bool colder(int a, int b) const { return policy_.colder(a, b); }
  template <class Eligible>
  std::vector<int> coldest_residents(const SizeClass& size_class, size_t count, Eligible eligible) const;
  template <class Eligible>
  int coldest_evictable(const SizeClass& size_class, Eligible eligible) const;
  template <class Eligible>
  int hottest(const SizeClass& size_class, Eligible eligible) const;
  static int64_t take_gpu_slot(SizeClass& size_class);
  template <class Eligible>
  int64_t take_host_slot(SizeClass& size_class, Eligible may_lose_its_copy);
  Move load(int id, const std::vector<int>& pinned);
  Move write_back(int id, int64_t gpu_slot, int64_t host_slot);
  void clean_coldest(SizeClass& size_class, size_t limit);
  void admit(int id);
  void lend(SizeClass& size_class, int64_t offset, int idle_layer, std::vector<Move>& moves);

  int layers_, experts_;
  std::vector<int64_t> layer_size_classes_;
  std::vector<SizeClass> size_classes_;
  Policy policy_;
  std::vector<int64_t> gpu_, host_;  // each expert's slot, or NOWHERE
  std::vector<Transit> transit_;
  std::vector<Move> background_;
  std::deque<int> wanted_;  // the last prompt's picks that are yet to be admitted
  bool prompt_is_new_ = false;
  size_t next_size_class_ = 0;  // background work takes the size classes in turn
  PlacementCounters counters_{};
};
