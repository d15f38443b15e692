// Routing that fetches no expert, as in a prefill and in the drafter. A decode round's routing is in lane.cu.
#include "route.cuh"

// A block for each token.
KERNEL(route, TOKEN_THREADS, 1)(const float* __restrict__ logits, const float* __restrict__ bias, int expert_count,
                                int k, float routed_scale, int* experts, float* weights) {
  __shared__ Ranking ranking;
  logits += static_cast<int64_t>(blockIdx.x) * expert_count;
  score_experts(logits, bias, expert_count, ranking);
  __syncthreads();
  if (warp_id() > 0) return;
  const Pick pick = choose_experts(logits, expert_count, k, routed_scale, ranking);
  if (lane_id() < k) {
    experts[blockIdx.x * k + pick.place] = pick.expert;
    weights[blockIdx.x * k + pick.place] = pick.weight;
  }
}
