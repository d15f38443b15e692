// The router's choice of experts. Pick i = token x k + place is one token's choice of one expert.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int MAX_EXPERTS = 1024;

DEVICE float affinity(float logit) { return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit))); }

// A block for each token. Whatever the logits, even NaN, the k experts are distinct and in range.
KERNEL(route, THREADS, 1)(const float* __restrict__ logits, const float* __restrict__ bias, int expert_count, int k,
                          float routed_scale, int* experts, float* weights) {
  __shared__ uint32_t keys[MAX_EXPERTS];
  __shared__ float affinities[MAX_EXPERTS];
  logits += static_cast<int64_t>(blockIdx.x) * expert_count;
#pragma unroll 2
  for (int expert = threadIdx.x; expert < expert_count; expert += THREADS) {
    affinities[expert] = affinity(logits[expert]);
    keys[expert] = ordered_key(affinities[expert] + bias[expert]);
  }
  __syncthreads();
  if (warp_id() > 0) return;

  const int lane = lane_id();  // from here on, a lane touches only its own keys
  int chosen = MAX_EXPERTS;  // lane i keeps the i-th best
  for (int round = 0; round < k; ++round) {
    uint32_t best_key = 0;
    int best = MAX_EXPERTS;
#pragma unroll 6
    for (int expert = lane; expert < expert_count; expert += WARP) {
      if (keys[expert] > best_key) best_key = keys[expert], best = expert;
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      const uint32_t other_key = __shfl_xor_sync(ALL_LANES, best_key, distance);
      const int other = __shfl_xor_sync(ALL_LANES, best, distance);
      if (other_key > best_key || (other_key == best_key && other < best)) best_key = other_key, best = other;
    }
    if (lane == round) chosen = best;
    if (lane == best % WARP) keys[best] = 0;
  }

  const float weight = lane < k ? affinities[chosen] : 0.0f;
  const float total = lanes_sum(weight);
  int place = 0;
  for (int other = 0; other < k; ++other) place += __shfl_sync(ALL_LANES, chosen, other) < chosen;
  if (lane < k) {
    experts[blockIdx.x * k + place] = chosen;
    weights[blockIdx.x * k + place] = routed_scale * weight / (total + 1e-20f);
  }
}
