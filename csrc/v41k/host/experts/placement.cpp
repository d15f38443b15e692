#include "placement.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <stdexcept>
#include <utility>

Placement::Placement(const PlacementSpec& spec, const float* profile)
    : layers_(spec.layers),
      experts_(spec.experts),
      layer_size_classes_(spec.layer_size_classes),
      size_classes_(spec.slot_bytes.size()),
      policy_(layers_, experts_),
      gpu_(static_cast<size_t>(layers_) * experts_, NOWHERE),
      host_(gpu_),
      transit_(gpu_.size(), Transit::NONE) {
  if (profile) policy_.seed(profile);
  for (int layer = 0; layer < layers_; ++layer) size_classes_.at(layer_size_classes_[layer]).layers.push_back(layer);
  for (const SlotSpec& slot : spec.gpu_slots) size_classes_.at(slot.size_class).free_gpu.insert(slot.offset);
  for (const SlotSpec& slot : spec.host_slots) size_classes_.at(slot.size_class).free_host.push_back(slot.offset);

  for (size_t index = 0; index < size_classes_.size(); ++index) {
    SizeClass& size_class = size_classes_[index];
    const int gpu_slots = size_class.free_gpu.size(), members = size_class.layers.size() * experts_;
    const int spare = gpu_slots + static_cast<int>(size_class.free_host.size()) - members;
    if (spare < 0 || gpu_slots < spec.round_experts) throw std::invalid_argument("a size class has too few slots");
    size_class.slot_bytes = spec.slot_bytes[index];
    // Half of the spare host slots hold clean copies of the coldest residents. The other half keep the copies of
    // experts just loaded, which are the likeliest to leave again.
    size_class.clean_reserve = gpu_slots < members ? (spare + 1) / 2 : 0;
    size_class.transit_limit = gpu_slots - spec.round_experts;

    std::vector<int> ranking;
    for (int layer : size_class.layers) std::copy_n(policy_.ranking(layer), experts_, std::back_inserter(ranking));
    std::sort(ranking.begin(), ranking.end(), [&](int a, int b) { return colder(b, a); });
    for (int id : ranking) {
      if (size_class.free_gpu.empty()) host_[id] = take_host_slot(size_class, [](int) { return false; });
      else gpu_[id] = take_gpu_slot(size_class);
    }
  }
}

std::vector<Move> Placement::route(int layer, const int* picks, int count) {
  policy_.observe_round(layer, picks, count);
  std::vector<int> distinct;
  for (int pick = 0; pick < count; ++pick) {
    const int id = layer * experts_ + picks[pick];
    if (std::find(distinct.begin(), distinct.end(), id) == distinct.end()) distinct.push_back(id);
  }
  std::vector<Move> moves;
  for (int id : distinct) {
    if (gpu_[id] == NOWHERE) moves.push_back(load(id, distinct));
  }
  counters_.misses += moves.size();
  counters_.hits += distinct.size() - moves.size();
  return moves;
}

Move Placement::load(int id, const std::vector<int>& pinned) {
  SizeClass& size_class = size_class_of(id);
  transit_[id] = Transit::NONE;  // any background load comes too late, and finish_background will drop it
  counters_.loaded_bytes += size_class.slot_bytes;
  Move move{NOWHERE, host_[id], size_class.slot_bytes, LOAD, id, -1, 0};
  if (!size_class.free_gpu.empty()) {
    gpu_[id] = move.gpu = take_gpu_slot(size_class);
    return move;
  }
  const int victim = move.evicted = coldest_evictable(
      size_class, [&](int other) { return std::find(pinned.begin(), pinned.end(), other) == pinned.end(); });
  if (victim < 0) throw std::logic_error("no expert can be evicted");
  gpu_[id] = move.gpu = gpu_[victim];
  gpu_[victim] = NOWHERE;
  if (host_[victim] == NOWHERE) {
    move.kind = SWAP;
    std::swap(host_[victim], host_[id]);
    ++counters_.swaps, ++counters_.write_backs, counters_.written_bytes += size_class.slot_bytes;
  }
  return move;
}

void Placement::end_prompt(int layer, const int* picks, int count) {
  if (!prompt_is_new_) wanted_.clear();
  prompt_is_new_ = true;
  policy_.observe_prompt(layer, picks, count);
  for (int pick = 0; pick < count; ++pick) {
    if (gpu_[layer * experts_ + picks[pick]] == NOWHERE) wanted_.push_back(layer * experts_ + picks[pick]);
  }
}

std::vector<Move> Placement::start_background(int loads, int write_backs) {
  start_loads(loads);
  start_write_backs(write_backs);
  return background_;
}

std::vector<Move> Placement::start_loads(int loads) {
  if (!background_.empty()) throw std::logic_error("background moves are still under way");
  if (prompt_is_new_) {
    std::sort(wanted_.begin(), wanted_.end(), [&](int a, int b) { return colder(b, a); });
    wanted_.erase(std::unique(wanted_.begin(), wanted_.end()), wanted_.end());
    prompt_is_new_ = false;
  }
  const auto has_room = [&](size_t bound) { return background_.size() < bound; };
  for (; has_room(loads) && !wanted_.empty(); wanted_.pop_front()) admit(wanted_.front());
  for (size_t turn = 0; turn < size_classes_.size(); ++turn) {
    SizeClass& size_class = size_classes_[(next_size_class_ + turn) % size_classes_.size()];
    while (has_room(loads) && !size_class.free_gpu.empty() && size_class.may_start_transit()) {
      const int id =
          hottest(size_class, [&](int other) { return gpu_[other] == NOWHERE && transit_[other] == Transit::NONE; });
      if (id < 0) break;
      admit(id);
    }
  }
  return background_;
}

std::vector<Move> Placement::start_write_backs(int write_backs) {
  const size_t loads = background_.size(), both_directions = loads + write_backs;
  for (size_t turn = 0; turn < size_classes_.size() && background_.size() < both_directions; ++turn) {
    clean_coldest(size_classes_[(next_size_class_ + turn) % size_classes_.size()], both_directions);
  }
  ++next_size_class_;
  return {background_.begin() + loads, background_.end()};
}

void Placement::admit(int id) {
  SizeClass& size_class = size_class_of(id);
  if (gpu_[id] != NOWHERE || transit_[id] != Transit::NONE || !size_class.may_start_transit()) return;
  Move move{NOWHERE, host_[id], size_class.slot_bytes, LOAD, id, -1, 0};
  if (!size_class.free_gpu.empty()) {
    move.gpu = take_gpu_slot(size_class);
  } else {
    move.evicted = coldest_evictable(size_class, [&](int other) { return host_[other] != NOWHERE; });
    if (move.evicted < 0 || !colder(move.evicted, id)) return;
    move.gpu = std::exchange(gpu_[move.evicted], NOWHERE);
  }
  transit_[id] = Transit::ARRIVING;
  ++size_class.in_transit, ++counters_.admissions, counters_.loaded_bytes += size_class.slot_bytes;
  background_.push_back(move);
}

void Placement::clean_coldest(SizeClass& size_class, size_t limit) {
  // Empty slots are used before any expert is evicted, so they count towards the reserve.
  const int wanted = size_class.clean_reserve - static_cast<int>(size_class.free_gpu.size());
  if (wanted <= 0) return;
  const std::vector<int> reserve = coldest_residents(size_class, wanted, [](int) { return true; });
  for (int id : reserve) {
    if (host_[id] != NOWHERE) continue;
    if (background_.size() >= limit || !size_class.may_start_transit()) return;
    const int64_t host_slot = take_host_slot(size_class, [&](int other) { return colder(reserve.back(), other); });
    if (host_slot == NOWHERE) return;
    transit_[id] = Transit::LEAVING;
    ++size_class.in_transit;
    background_.push_back(write_back(id, gpu_[id], host_slot));
  }
}

void Placement::finish_background() {
  for (const Move& move : background_) {
    SizeClass& size_class = size_class_of(move.expert);
    if (move.kind == WRITE_BACK) host_[move.expert] = move.other;
    else if (transit_[move.expert] == Transit::ARRIVING) gpu_[move.expert] = move.gpu;
    else size_class.free_gpu.insert(move.gpu);
    transit_[move.expert] = Transit::NONE;
    --size_class.in_transit;
  }
  background_.clear();
}

std::vector<Move> Placement::lend(int64_t offset, int idle_layer) {
  if (!background_.empty()) throw std::logic_error("background moves are still under way");
  std::vector<Move> moves;
  for (SizeClass& size_class : size_classes_) lend(size_class, offset, idle_layer, moves);
  return moves;
}

void Placement::lend(SizeClass& size_class, int64_t offset, int idle_layer, std::vector<Move>& moves) {
  while (!size_class.free_gpu.empty() && *size_class.free_gpu.begin() < offset) {
    size_class.lent.push_back(size_class.free_gpu.extract(size_class.free_gpu.begin()).value());
  }
  std::vector<int> in_the_way;
  for (int layer : size_class.layers) {
    for (int id = layer * experts_; id < (layer + 1) * experts_; ++id) {
      if (gpu_[id] != NOWHERE && gpu_[id] < offset) in_the_way.push_back(id);
    }
  }
  if (in_the_way.empty()) return;

  const auto idle = [&](int id) { return id / experts_ >= idle_layer; };
  const size_t too_many = in_the_way.size() - std::min(in_the_way.size(), size_class.free_gpu.size());
  std::vector<int> leaving = coldest_residents(size_class, too_many, idle);
  for (int id : coldest_residents(size_class, too_many - leaving.size(), std::not_fn(idle))) leaving.push_back(id);
  std::vector<int64_t> vacated;
  for (int id : leaving) vacated.push_back(std::exchange(gpu_[id], NOWHERE));
  for (size_t index = leaving.size(); index-- > 0;) {
    const int id = leaving[index];
    if (host_[id] == NOWHERE) {
      host_[id] = take_host_slot(size_class, [](int) { return true; });
      if (host_[id] == NOWHERE) throw std::logic_error("the host arena cannot hold what is to be lent");
      moves.push_back(write_back(id, vacated[index], host_[id]));
    }
    if (vacated[index] < offset) size_class.lent.push_back(vacated[index]);
    else size_class.free_gpu.insert(vacated[index]);
  }

  // The hottest experts get the highest slots, which the next loan is least likely to reach.
  std::sort(in_the_way.begin(), in_the_way.end(),
            [&](int a, int b) { return idle(a) != idle(b) ? idle(b) : colder(b, a); });
  for (int id : in_the_way) {
    if (gpu_[id] == NOWHERE) continue;
    size_class.lent.push_back(gpu_[id]);
    moves.push_back({gpu_[id], take_gpu_slot(size_class), size_class.slot_bytes, RELOCATE, id, -1, 0});
    gpu_[id] = moves.back().other;
  }
}

void Placement::give_back() {
  for (SizeClass& size_class : size_classes_) {
    size_class.free_gpu.insert(size_class.lent.begin(), size_class.lent.end());
    size_class.lent.clear();
  }
}

void Placement::reseed(const float* profile) {
  policy_.seed(profile);
  wanted_.clear();
}

// Up to `count` eligible residents, from the coldest up, by a merge of the layers' rankings.
template <class Eligible>
std::vector<int> Placement::coldest_residents(const SizeClass& size_class, size_t count, Eligible eligible) const {
  using Rest = std::pair<const int*, const int*>;
  const auto hotter = [&](const Rest& a, const Rest& b) { return colder(*b.first, *a.first); };
  std::vector<Rest> heap;
  const auto push = [&](const int* next, const int* end) {
    next = std::find_if(next, end, [&](int id) { return gpu_[id] != NOWHERE && eligible(id); });
    if (next == end) return;
    heap.emplace_back(next, end);
    std::push_heap(heap.begin(), heap.end(), hotter);
  };
  for (int layer : size_class.layers) push(policy_.ranking(layer), policy_.ranking(layer) + experts_);
  std::vector<int> found;
  while (found.size() < count && !heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), hotter);
    const auto [next, end] = heap.back();
    heap.pop_back();
    found.push_back(*next);
    push(next + 1, end);
  }
  return found;
}

// This function and the next give -1 if no expert is eligible.
template <class Eligible>
int Placement::coldest_evictable(const SizeClass& size_class, Eligible eligible) const {
  int found = -1;
  for (int layer : size_class.layers) {
    const int* ranking = policy_.ranking(layer);
    for (int place = 0; place < experts_ && (found < 0 || colder(ranking[place], found)); ++place) {
      const int id = ranking[place];
      if (gpu_[id] != NOWHERE && transit_[id] == Transit::NONE && eligible(id)) found = id;
    }
  }
  return found;
}

template <class Eligible>
int Placement::hottest(const SizeClass& size_class, Eligible eligible) const {
  int found = -1;
  for (int layer : size_class.layers) {
    const int* ranking = policy_.ranking(layer);
    for (int place = experts_ - 1; place >= 0 && (found < 0 || colder(found, ranking[place])); --place) {
      if (eligible(ranking[place])) found = ranking[place];
    }
  }
  return found;
}

// Takes the highest free slot, since lending starts from the lowest.
int64_t Placement::take_gpu_slot(SizeClass& size_class) {
  return size_class.free_gpu.extract(std::prev(size_class.free_gpu.end())).value();
}

// Takes a free host slot, or else the host copy of the hottest resident that may lose it.
template <class Eligible>
int64_t Placement::take_host_slot(SizeClass& size_class, Eligible may_lose_its_copy) {
  if (!size_class.free_host.empty()) {
    const int64_t slot = size_class.free_host.back();
    size_class.free_host.pop_back();
    return slot;
  }
  const int loser =
      hottest(size_class, [&](int id) { return host_[id] != NOWHERE && gpu_[id] != NOWHERE && may_lose_its_copy(id); });
  return loser < 0 ? NOWHERE : std::exchange(host_[loser], NOWHERE);
}

Move Placement::write_back(int id, int64_t gpu_slot, int64_t host_slot) {
  const int64_t bytes = size_class_of(id).slot_bytes;
  ++counters_.write_backs, counters_.written_bytes += bytes;
  return {gpu_slot, host_slot, bytes, WRITE_BACK, id, -1, 0};
}
