// The mixture of experts, apart from its matrix products. Pick i = token x k + j is a token's j-th choice of an expert.
#include "quantized_row.cuh"
#include "swiglu.cuh"

constexpr int THREADS = 256;

// A stable sort of the picks by expert, so every rank finds the same `sorted_ids`; `rows` is its inverse. A block works
// for one expert, and each of its warps for a run of picks.
KERNEL(sort_picks, THREADS, 1)(const int* __restrict__ experts, int picks, int* sorted_ids, int* rows, int* starts) {
  __shared__ int of_earlier_experts, of_warp[THREADS / WARP];
  const int expert = blockIdx.x, run = ceil_div(picks, THREADS) * WARP;
  const int start = warp_id() * run, stop = min(start + run, picks);
  if (threadIdx.x == 0) of_earlier_experts = 0;
  if (lane_id() == 0) of_warp[warp_id()] = 0;
  __syncthreads();
  int earlier = 0, own = 0;
#pragma unroll 8
  for (int pick = start + lane_id(); pick < stop; pick += WARP) {
    earlier += experts[pick] < expert;
    own += experts[pick] == expert;
  }
  atomicAdd(&of_earlier_experts, earlier);
  atomicAdd(&of_warp[warp_id()], own);
  __syncthreads();

  int row = of_earlier_experts;
  if (threadIdx.x == 0) starts[expert] = row;
  if (threadIdx.x == 0 && expert == gridDim.x - 1) starts[expert + 1] = picks;
  for (int warp = 0; warp < warp_id(); ++warp) row += of_warp[warp];
#pragma unroll 4
  for (int first = start; first < stop; first += WARP) {
    const int pick = first + lane_id();
    const bool chose = pick < stop && experts[pick] == expert;
    const uint32_t lanes = __ballot_sync(ALL_LANES, chose);
    if (chose) sorted_ids[rows[pick] = row + __popc(lanes & ((1u << lane_id()) - 1))] = pick;
    row += __popc(lanes);
  }
}

// Rounds x to 8 bits, once for all the blocks that will multiply it. The grid is (tiles of columns, rows).
KERNEL(quantize_rows, THREADS, 1)(const half* __restrict__ x, int first_input, int inputs, int columns, int8_t* codes,
                                  float* scales) {
  const int vectors = columns / VECTOR, index = blockIdx.x * THREADS + threadIdx.x;
  const int place = blockIdx.y * vectors + index;
  const QuantizedVector own = quantize(input_vector({x, first_input, inputs}, blockIdx.y, index));
  if (index >= vectors) return;
  reinterpret_cast<uint2*>(codes)[place] = own.codes;
  if (index % GROUP_LANES == 0) scales[place / GROUP_LANES] = own.scale;
}

// The blocks share out the rows.
KERNEL(activate, THREADS, 1)(const float* __restrict__ gates, const float* __restrict__ ups, int stride, int rows,
                           int width, float limit, half* out) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    for (int column = threadIdx.x; column < width; column += THREADS) {
      out[row * width + column] = swiglu(gates[row * stride + column], ups[row * stride + column], limit);
    }
  }
}

// Adds a tile's `count` outputs, those from `first_row` on in sorted order, to their tokens' totals. A block for each
// token, and a lane for each of its picks. Tiles come by rising expert, so where they are cut changes no bit.
KERNEL(add_picks, THREADS, 1)(const float* __restrict__ outputs, int first_row, int count,
                              const int* __restrict__ rows, const float* __restrict__ weights, int k, int width,
                              float* __restrict__ totals) {
  constexpr int TURNS = 5;  // columns of a thread whose loads overlap
  const int64_t token = blockIdx.x;
  const int own_row = lane_id() < k ? rows[token * k + lane_id()] - first_row : -1;
  const float own_weight = lane_id() < k ? weights[token * k + lane_id()] : 0.0f;
  const uint32_t in_tile = __ballot_sync(ALL_LANES, own_row >= 0 && own_row < count);
  for (int first = 0; in_tile != 0 && first < width; first += TURNS * THREADS) {
    const auto column = [&](int turn) { return first + turn * THREADS + static_cast<int>(threadIdx.x); };
    float sums[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      sums[turn] = column(turn) < width ? totals[token * width + column(turn)] : 0.0f;
    }
    for (uint32_t left = in_tile; left != 0; left &= left - 1) {
      const int64_t row = __shfl_sync(ALL_LANES, own_row, __ffs(left) - 1);
      const float weight = __shfl_sync(ALL_LANES, own_weight, __ffs(left) - 1);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        sums[turn] = fmaf(weight, outputs[row * width + min(column(turn), width - 1)], sums[turn]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (column(turn) < width) totals[token * width + column(turn)] = sums[turn];
    }
  }
}
