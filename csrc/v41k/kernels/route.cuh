// The router's choice of k experts for a token. Whatever the logits, even NaN, they are distinct and in range.
#pragma once

#include "common.cuh"

constexpr int MAX_EXPERTS = 1024;
constexpr int TOKEN_THREADS = 128;  // threads that score a token's experts; one warp then chooses

// One token's scores and best experts, in shared memory.
struct Ranking {
  uint32_t keys[MAX_EXPERTS];
  uint16_t candidates[MAX_EXPERTS];
  int best[WARP];
};

struct Pick {
  int place, expert;  // places go by rising expert
  float weight;
};

DEVICE float affinity(float logit) { return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit))); }

// Fills `ranking.keys`. An aligned run of TOKEN_THREADS threads calls this, and a barrier must follow.
DEVICE void score_experts(const float* logits, const float* bias, int expert_count, Ranking& ranking) {
  constexpr int AT_ONCE = 3;  // so that the loads of 384 experts are all in flight together
  for (int first = threadIdx.x % TOKEN_THREADS; first < expert_count; first += AT_ONCE * TOKEN_THREADS) {
    float own_logits[AT_ONCE], biases[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int expert = min(first + i * TOKEN_THREADS, expert_count - 1);
      own_logits[i] = logits[expert], biases[i] = bias[expert];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int expert = first + i * TOKEN_THREADS;
      if (expert < expert_count) ranking.keys[expert] = ordered_key(affinity(own_logits[i]) + biases[i]);
    }
  }
}

// The k-th best of the lanes' best keys. At least k keys reach it, and seldom more than one or two others.
DEVICE uint32_t least_candidate_key(const Ranking& ranking, int expert_count, int k) {
  uint32_t own = 0;
#pragma unroll 12
  for (int expert = lane_id(); expert < expert_count; expert += WARP) own = max(own, ranking.keys[expert]);
  int ahead = 0;
#pragma unroll
  for (int lane = 0; lane < WARP; ++lane) {
    const uint32_t other = __shfl_sync(ALL_LANES, own, lane);
    ahead += other > own || (other == own && lane < lane_id());
  }
  return __shfl_sync(ALL_LANES, own, __ffs(__ballot_sync(ALL_LANES, ahead == k - 1)) - 1);
}

// A whole warp calls this, and its first k lanes each get a pick. Ranking a few candidates at once is quicker than k
// reductions, each of which would wait for the one before.
DEVICE Pick choose_experts(const float* logits, int expert_count, int k, float routed_scale, Ranking& ranking) {
  const int lane = lane_id();
  const uint32_t least = least_candidate_key(ranking, expert_count, k);
  int count = 0;
#pragma unroll 12
  for (int first = 0; first < expert_count; first += WARP) {
    const bool reaches = first + lane < expert_count && ranking.keys[first + lane] >= least;
    const uint32_t lanes = __ballot_sync(ALL_LANES, reaches);
    if (reaches) ranking.candidates[count + __popc(lanes & ((1u << lane) - 1))] = first + lane;
    count += __popc(lanes);
  }
  __syncwarp();
  for (int own = lane; own < count; own += WARP) {
    const int expert = ranking.candidates[own];
    const uint32_t key = ranking.keys[expert];
    int ahead = 0;
#pragma unroll 2
    for (int other = 0; other < count; ++other) {
      const uint32_t other_key = ranking.keys[ranking.candidates[other]];
      ahead += other_key > key || (other_key == key && other < own);
    }
    if (ahead < k) ranking.best[ahead] = expert;
  }
  __syncwarp();

  const int expert = ranking.best[min(lane, k - 1)];
  const float logit = logits[expert];
  int place = 0;
#pragma unroll 6
  for (int other = 0; other < k; ++other) place += ranking.best[other] < expert;
  const float weight = lane < k ? affinity(logit) : 0.0f;
  return {place, expert, routed_scale * weight / (lanes_sum(weight) + 1e-20f)};
}
