// One tile of out = x · weightᵀ on the tensor cores, with the weights dequantised on their way to shared memory.
//
// In each step every thread decodes one group of 32 weights, so ROWS x DEPTH is the same for all tile shapes. While the
// warps multiply one step, the next step's bytes are on their way to registers.
#pragma once

#include "counted.cuh"
#include "formats.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;

// The warps form a grid over tokens and weight rows. A token's result does not depend on its place in the tile, on the
// other tokens or on the tile's shape.
template <int TOKENS_, int ROWS_, int TOKEN_WARPS_, int ROW_WARPS_>
struct Tile {
  static constexpr int TOKENS = TOKENS_, ROWS = ROWS_, DEPTH = THREADS * GROUP / ROWS;
  static constexpr int TOKEN_WARPS = TOKEN_WARPS_, ROW_WARPS = ROW_WARPS_;
  static_assert(TOKEN_WARPS * ROW_WARPS == WARPS);
  static constexpr int STRIDE = DEPTH + VECTOR;  // the padding puts neighbouring rows in different banks

  struct Operands {
    alignas(32) half x[TOKENS * STRIDE];
    alignas(32) half weights[ROWS * STRIDE];
  };

  struct Shared {
    union {
      Operands operands;
      alignas(32) float results[WARPS][FRAGMENT * FRAGMENT];
    };
    // The caller fills these two arrays, and repeats the last entry past its `tokens`.
    int x_starts[TOKENS];
    int out_rows[TOKENS];
  };
};

constexpr int SMALL_TOKENS = 64;
constexpr int LARGE_TOKENS = 128;
constexpr int GEMM_ROWS = 128;

using SmallTile = Tile<SMALL_TOKENS, GEMM_ROWS, 2, 4>;
using LargeTile = Tile<LARGE_TOKENS, GEMM_ROWS, 2, 4>;

// Blocks on a multiprocessor, as many as sm_70's registers hold: one block's unpacking hides behind another's products.
constexpr int GEMM_BLOCKS = sizeof(FORMAT::Raw) <= 48 ? 2 : 1;

struct TileWeights {
  Planes planes;
  const uint32_t* codebook;
  int groups_per_row;
  int first_row, rows;  // the tile's first row of the matrix, and how many rows there are from it on
};

// Calls `store(out row, weight row within the tile, sum)` for each result.
template <class T, class Format, class Store>
DEVICE void multiply_tile(typename T::Shared& shared, const TileInput& input, int tokens, const TileWeights& weights,
                          Store store) {
  constexpr int STEP_GROUPS = T::DEPTH / GROUP, STEP_VECTORS = T::DEPTH / VECTOR;
  constexpr int X_VECTORS = T::TOKENS * STEP_VECTORS / THREADS;
  constexpr int EARLY_VECTORS = 1;  // loaded ahead; more would not fit the registers beside the fragments
  constexpr int TOKEN_FRAGMENTS = T::TOKENS / FRAGMENT / T::TOKEN_WARPS;
  constexpr int ROW_FRAGMENTS = T::ROWS / FRAGMENT / T::ROW_WARPS;

  // Eight neighbouring threads take 4 rows x 2 groups, so that their 16-byte stores fall in different banks.
  const int own_row = threadIdx.x / 2 % 4 + threadIdx.x / (4 * STEP_GROUPS) * 4;
  const int own_group = threadIdx.x % 2 + threadIdx.x / 8 % (STEP_GROUPS / 2) * 2;
  // Past an edge a thread decodes the last row or group again; those products are dropped, or meet zeros.
  const int row_start = (weights.first_row + min(own_row, weights.rows - 1)) * weights.groups_per_row;
  const auto group_at = [&](int step) {
    return row_start + min(step * STEP_GROUPS + own_group, weights.groups_per_row - 1);
  };
  const int own_vector = threadIdx.x % STEP_VECTORS;
  const auto own_token = [](int i) {
    return static_cast<int>(threadIdx.x / STEP_VECTORS) + i * (THREADS / STEP_VECTORS);
  };

  typename Format::Raw raw;
  uint4 x[X_VECTORS];
  const auto fetch_x = [&](int step, int first, int stop) {
    const int column = step * T::DEPTH + own_vector * VECTOR - input.first_input;
    const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
#pragma unroll
    for (int i = first; i < stop; ++i) {
      x[i] = present ? load_vector(input.x + (shared.x_starts[own_token(i)] + column)) : zero_vector();
    }
  };

  const int row_warp = uniform(warp_id() % T::ROW_WARPS), token_warp = uniform(warp_id() / T::ROW_WARPS);
  // Token fragments alternate between the warps, so that a part-filled tile still keeps all of them busy.
  const auto first_token = [&](int i) { return (i * T::TOKEN_WARPS + token_warp) * FRAGMENT; };
  const auto first_row = [&](int j) { return (row_warp * ROW_FRAGMENTS + j) * FRAGMENT; };

  SumFragment sums[TOKEN_FRAGMENTS][ROW_FRAGMENTS];
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; ++i) {
#pragma unroll
    for (int j = 0; j < ROW_FRAGMENTS; ++j) wmma::fill_fragment(sums[i][j], 0.0f);
  }

  __syncthreads();  // the row lists and the codebook are in place
  const int steps = ceil_div(weights.groups_per_row, STEP_GROUPS);
  with_count<TOKEN_FRAGMENTS>(ceil_div(tokens, T::TOKEN_WARPS * FRAGMENT), [&](auto fragments) {
    constexpr int X_USED = X_VECTORS * decltype(fragments)::value / TOKEN_FRAGMENTS;
    raw = Format::load(weights.planes, group_at(0));
    fetch_x(0, 0, X_USED);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < X_USED; ++i) {
        store_vector(shared.operands.x + own_token(i) * T::STRIDE + own_vector * VECTOR, x[i]);
      }
      store_halves<Format>(raw, step * STEP_GROUPS + own_group, weights.codebook,
                           shared.operands.weights + own_row * T::STRIDE + own_group * GROUP);
      __syncthreads();
      raw = Format::load(weights.planes, group_at(step + 1));
      fetch_x(step + 1, 0, EARLY_VECTORS);
#pragma unroll 1  // or ptxas loads fragments so early that registers spill
      for (int depth = 0; depth < T::DEPTH; depth += FRAGMENT) {
        TransposedFragment right[ROW_FRAGMENTS];
#pragma unroll
        for (int j = 0; j < ROW_FRAGMENTS; ++j) {
          wmma::load_matrix_sync(right[j], shared.operands.weights + first_row(j) * T::STRIDE + depth, T::STRIDE);
        }
#pragma unroll
        for (int i = 0; i < decltype(fragments)::value; ++i) {
          LeftFragment left;
          wmma::load_matrix_sync(left, shared.operands.x + first_token(i) * T::STRIDE + depth, T::STRIDE);
#pragma unroll
          for (int j = 0; j < ROW_FRAGMENTS; ++j) wmma::mma_sync(sums[i][j], left, right[j], sums[i][j]);
        }
      }
      fetch_x(step + 1, EARLY_VECTORS, X_USED);
      __syncthreads();
    }
  });

  float* results = shared.results[warp_id()];
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; ++i) {
    if (first_token(i) >= tokens) continue;
#pragma unroll
    for (int j = 0; j < ROW_FRAGMENTS; ++j) {
      wmma::store_matrix_sync(results, sums[i][j], FRAGMENT, wmma::mem_row_major);
      __syncwarp();
#pragma unroll 2
      for (int item = lane_id(); item < FRAGMENT * FRAGMENT; item += WARP) {
        const int token = first_token(i) + item / FRAGMENT, row = first_row(j) + item % FRAGMENT;
        if (token < tokens && row < weights.rows) store(shared.out_rows[token], row, results[item]);
      }
      __syncwarp();
    }
  }
}
