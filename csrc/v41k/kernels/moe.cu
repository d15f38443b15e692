// The mixture of experts, apart from its matrix products. Pick i = token x k + place is one token's choice of one expert.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int MAX_EXPERTS = 1024;
constexpr int QUANTIZED_BLOCK = 32;

DEVICE float affinity(float logit) { return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit))); }

// A warp for each token. Whatever the logits, even NaN, the k experts are distinct and in range.
KERNEL(route, WARP, 1)(const float* __restrict__ logits, const float* __restrict__ bias, int expert_count, int k,
                       float routed_scale, int* experts, float* weights) {
  __shared__ uint32_t keys[MAX_EXPERTS];  // a lane touches only its own
  const int lane = lane_id();
  logits += static_cast<int64_t>(blockIdx.x) * expert_count;
#pragma unroll 4
  for (int expert = lane; expert < expert_count; expert += WARP) {
    keys[expert] = ordered_key(affinity(logits[expert]) + bias[expert]);
  }

  int chosen = MAX_EXPERTS;  // lane i keeps the i-th best
  for (int round = 0; round < k; ++round) {
    uint32_t best_key = 0;
    int best = MAX_EXPERTS;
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

  const float weight = lane < k ? affinity(logits[chosen]) : 0.0f;
  const float total = lanes_sum(weight);
  int place = 0;
  for (int other = 0; other < k; ++other) place += __shfl_sync(ALL_LANES, chosen, other) < chosen;
  if (lane < k) {
    experts[blockIdx.x * k + place] = chosen;
    weights[blockIdx.x * k + place] = routed_scale * weight / (total + 1e-20f);
  }
}

// Lists the picks by expert, a block for each expert. Their order within an expert varies, and changes no result.
KERNEL(group_picks, THREADS, 1)(const int* __restrict__ experts, int picks, int* order, int* starts) {
  __shared__ int cursor;
  const int expert = blockIdx.x;
  if (threadIdx.x == 0) cursor = 0;
  __syncthreads();
  int earlier = 0;
#pragma unroll 8
  for (int pick = threadIdx.x; pick < picks; pick += THREADS) earlier += experts[pick] < expert;
  atomicAdd(&cursor, earlier);
  __syncthreads();
  if (threadIdx.x == 0) {
    starts[expert] = cursor;
    if (expert == gridDim.x - 1) starts[expert + 1] = picks;
  }
  __syncthreads();
#pragma unroll 8
  for (int pick = threadIdx.x; pick < picks; pick += THREADS) {
    if (experts[pick] == expert) order[atomicAdd(&cursor, 1)] = pick;
  }
}

// 8-bit activations for expert_gemv, with a scale for each block of 32. A row's codes are the first 16 of every
// block, then the second 16 of every block, so that lanes on neighbouring blocks load neighbouring bytes.
KERNEL(quantize_rows, THREADS, 1)(const half* __restrict__ x, int columns, int8_t* codes, float* scales) {
  constexpr int HALF_BLOCK = QUANTIZED_BLOCK / 2;
  const int column = blockIdx.x * THREADS + threadIdx.x, row_start = blockIdx.y * columns;
  if (column >= columns) return;  // whole warps
  const float value = __half2float(x[row_start + column]), largest = lanes_max(fabsf(value));
  const int block = column / QUANTIZED_BLOCK, lane = lane_id();
  const int place = lane / HALF_BLOCK * (columns / 2) + block * HALF_BLOCK + lane % HALF_BLOCK;
  codes[row_start + place] = static_cast<int8_t>(largest > 0.0f ? __float2int_rn(value * (127.0f / largest)) : 0);
  // The maximum ignores NaN, which has to reach the logits rather than turn into a plausible number.
  const bool invalid = __any_sync(ALL_LANES, value != value);
  if (lane == 0) scales[(row_start + column) / QUANTIZED_BLOCK] = invalid ? infinity() : largest / 127.0f;
}

// The blocks share out the rows.
KERNEL(swiglu, THREADS, 1)(const float* __restrict__ gates, const float* __restrict__ ups, int stride, int rows,
                           int width, float limit, half* out) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    for (int column = threadIdx.x; column < width; column += THREADS) {
      float gate = gates[row * stride + column], up = ups[row * stride + column];
      gate = gate > limit ? limit : gate;  // unlike fminf, these keep a NaN
      up = fabsf(up) > limit ? copysignf(limit, up) : up;
      out[row * width + column] = __float2half(gate * sigmoid(gate) * up);
    }
  }
}

// `outputs` has a row for each pick, then the shared expert's for each token. The grid is (tokens, tiles of columns).
KERNEL(sum_experts, THREADS, 1)(const float* __restrict__ outputs, const float* __restrict__ weights, int k, int width,
                                float* out) {
  const int64_t token = blockIdx.x, tokens = gridDim.x;
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  float sum = 0.0f;
#pragma unroll 6
  for (int place = 0; place < k; ++place) {
    sum = fmaf(weights[token * k + place], outputs[(token * k + place) * width + column], sum);
  }
  out[token * width + column] = sum + outputs[(tokens * k + token) * width + column];
}
