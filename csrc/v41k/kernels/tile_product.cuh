// One tile of out = x · weightᵀ on the tensor cores, with the weights dequantised on their way to shared memory.
//
// A step has two phases: the threads fill shared memory, and then the warps multiply it while the next step's bytes are
// on their way to registers. Two blocks share a multiprocessor, so one's unpacking hides behind the other's products.
// The pointers to x and the weights must not be `__restrict__`, or ptxas moves their loads to the end of the step.
#pragma once

#include "counted.cuh"
#include "formats.cuh"
#include "swiglu.cuh"

constexpr int GEMM_ROWS = 128;
constexpr int GEMM_DEPTH = 64;  // of a step
constexpr int TOKEN_WARPS = 2;

// The warps form a grid over tokens and weight rows. A token's result does not depend on its place in the tile, on the
// other tokens or on the tile's shape.
template <int TOKENS_, int THREADS_>
struct Tile {
  static constexpr int TOKENS = TOKENS_, THREADS = THREADS_, WARPS = THREADS / WARP;
  static constexpr int ROW_WARPS = WARPS / TOKEN_WARPS, WARP_ROWS = GEMM_ROWS / ROW_WARPS;
  static constexpr int TOKEN_FRAGMENTS = TOKENS / TOKEN_WARPS / FRAGMENT, ROW_FRAGMENTS = WARP_ROWS / FRAGMENT;
  // The padding puts neighbouring rows in different banks.
  static constexpr int STRIDE = GEMM_DEPTH + VECTOR, RESULTS_STRIDE = WARP_ROWS + 8;

  struct Operands {
    alignas(32) half x[TOKENS * STRIDE];
    alignas(32) half weights[GEMM_ROWS * STRIDE];
  };

  struct Shared {
    union {
      Operands operands;
      alignas(32) float results[WARPS][FRAGMENT * RESULTS_STRIDE];
    };
    int x_starts[TOKENS];  // the caller fills it, and repeats the last entry past its `tokens`
  };

  using Sums = SumFragment[TOKEN_FRAGMENTS][ROW_FRAGMENTS];
};

constexpr int SMALL_TOKENS = 64;
constexpr int SMALL_THREADS = 256;
// Each warp of the large tile has 64 x 64 sums, so a fragment that it reads from shared memory serves four products.
constexpr int LARGE_TOKENS = 128;
constexpr int LARGE_THREADS = 128;

using SmallTile = Tile<SMALL_TOKENS, SMALL_THREADS>;
using LargeTile = Tile<LARGE_TOKENS, LARGE_THREADS>;

constexpr int GEMM_BLOCKS = 2;

struct TileWeights {
  Planes planes;
  const uint32_t* codebook;
  int groups_per_row;
  int first_row, rows;  // the tile's first row of the matrix, and how many rows there are from it on
  int up_offset;        // if not 0, the tile has half as many rows of `gate`, and those of `up` lie this much further
};

// Results go to `floats` or to `halves`, whichever is given, with the tile's first at `start`. SwiGLU's are halves.
struct TileOutput {
  float* floats;
  half* halves;
  int64_t start;
  int stride;
  float limit;
};

// The row of the matrix that is row `row` of the tile. Past the matrix's edge it is the last one again, whose products
// are dropped. A warp has the same rows of `gate` and of `up`, so it can apply the activation.
template <class T>
DEVICE int matrix_row(const TileWeights& weights, int row) {
  constexpr int HALF = T::WARP_ROWS / 2;
  const int own = weights.up_offset ? row / T::WARP_ROWS * HALF + row % HALF : row;
  return weights.first_row + min(own, weights.rows - 1) + row / HALF % 2 * weights.up_offset;
}

// Token fragments alternate between the warps, so that a part-filled tile still keeps all of them busy.
DEVICE int first_token_of(int fragment, int token_warp) { return (fragment * TOKEN_WARPS + token_warp) * FRAGMENT; }

// Adds a step's products for the warp's first FRAGMENTS of tokens. Each fragment is loaded a few products before its
// use, as a warp may have its scheduler to itself.
template <class T, int FRAGMENTS>
DEVICE void multiply_step(const half* x, const half* weights, typename T::Sums& sums) {
  LeftFragment left;
  TransposedFragment right[T::ROW_FRAGMENTS];
  const auto load_left = [&](int i, int depth) {
    wmma::load_matrix_sync(left, x + first_token_of(i, 0) * T::STRIDE + depth, T::STRIDE);
  };
  const auto load_right = [&](int j, int depth) {
    wmma::load_matrix_sync(right[j], weights + j * FRAGMENT * T::STRIDE + depth, T::STRIDE);
  };
  const auto multiply = [&](int depth, bool more) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      const LeftFragment current = left;
      if (i + 1 < FRAGMENTS) load_left(i + 1, depth);
      else if (more) load_left(0, depth + FRAGMENT);
#pragma unroll
      for (int j = 0; j < T::ROW_FRAGMENTS; ++j) {
        wmma::mma_sync(sums[i][j], current, right[j], sums[i][j]);
        if (more && i + 1 == FRAGMENTS) load_right(j, depth + FRAGMENT);
      }
    }
  };
  load_left(0, 0);
#pragma unroll
  for (int j = 0; j < T::ROW_FRAGMENTS; ++j) load_right(j, 0);
#pragma unroll 1  // or ptxas loads fragments so early that registers spill
  for (int depth = 0; depth < GEMM_DEPTH - FRAGMENT; depth += FRAGMENT) multiply(depth, true);
  multiply(GEMM_DEPTH - FRAGMENT, false);
}

// A token's results for four neighbouring weight rows.
template <class Value>
struct alignas(4 * sizeof(Value)) Four {
  Value values[4];

  DEVICE void store(Value* to, int count) const {
    if (count >= 4 && reinterpret_cast<uint64_t>(to) % sizeof(Four) == 0) {
      *reinterpret_cast<Four*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) to[i] = values[i];
    }
  }
};

// Writes the warp's results for up to 16 tokens, which lie in shared memory.
template <class T, bool GATED>
DEVICE void write_results(const float* results, int first_token, int tokens, int row_warp, int rows,
                          const TileOutput& out) {
  constexpr int WIDTH = GATED ? T::WARP_ROWS / 2 : T::WARP_ROWS, LANES = WIDTH / 4;
  const int column = lane_id() % LANES * 4, row = row_warp * WIDTH + column;
#pragma unroll 1  // or the widest formats spill
  for (int token = lane_id() / LANES; token < min(tokens - first_token, FRAGMENT); token += WARP / LANES) {
    const auto* own = reinterpret_cast<const Four<float>*>(results + token * T::RESULTS_STRIDE + column);
    const Four<float> sums = own[0], ups = own[GATED ? LANES : 0];
    const int64_t place = out.start + ((first_token + token) * out.stride + row);
    if (!GATED && out.floats) {
      sums.store(out.floats + place, rows - row);
      continue;
    }
    Four<half> halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves.values[i] = GATED ? swiglu(sums.values[i], ups.values[i], out.limit) : __float2half(sums.values[i]);
    }
    halves.store(out.halves + place, rows - row);
  }
}

// Without LOADS_AHEAD, for groups that are too wide for the registers, a step loads its own weights.
template <class T, class Format, bool LOADS_AHEAD>
DEVICE void multiply_tile(typename T::Shared& shared, const TileInput& input, int tokens, const TileWeights& weights,
                          const TileOutput& out) {
  constexpr int STEP_GROUPS = GEMM_DEPTH / GROUP, STEP_VECTORS = GEMM_DEPTH / VECTOR;
  constexpr int ROWS_AT_ONCE = T::THREADS / STEP_GROUPS, TOKENS_AT_ONCE = T::THREADS / STEP_VECTORS;
  constexpr int OWN_ROWS = GEMM_ROWS / ROWS_AT_ONCE;

  // Eight neighbouring threads take 4 rows x 2 groups, so that their 16-byte stores fall in different banks.
  const int own_row = threadIdx.x / STEP_GROUPS, own_group = threadIdx.x % STEP_GROUPS;
  const int own_token = threadIdx.x / STEP_VECTORS, own_vector = threadIdx.x % STEP_VECTORS;
  int row_starts[OWN_ROWS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    row_starts[i] = held(matrix_row<T>(weights, own_row + i * ROWS_AT_ONCE) * weights.groups_per_row);
  }
  typename Format::Raw raw[OWN_ROWS];
  // Past the end of a row a thread decodes its last group again, which meets zeros.
  const auto fetch_weights = [&](int i, int step) {
    const int group = min(step * STEP_GROUPS + own_group, weights.groups_per_row - 1);
    raw[i] = Format::load(weights.planes, row_starts[i] + group);
  };

  const int row_warp = uniform(warp_id() % T::ROW_WARPS), token_warp = uniform(warp_id() / T::ROW_WARPS);
  typename T::Sums sums;
#pragma unroll
  for (int i = 0; i < T::TOKEN_FRAGMENTS; ++i) {
#pragma unroll
    for (int j = 0; j < T::ROW_FRAGMENTS; ++j) wmma::fill_fragment(sums[i][j], 0.0f);
  }

  __syncthreads();  // `x_starts` and the codebook are in place
  const int steps = ceil_div(weights.groups_per_row, STEP_GROUPS);
  with_count<T::TOKEN_FRAGMENTS>(ceil_div(tokens, TOKEN_WARPS * FRAGMENT), [&](auto fragments) {
    constexpr int FRAGMENTS = decltype(fragments)::value;
    constexpr int X_VECTORS = FRAGMENTS * TOKEN_WARPS * FRAGMENT / TOKENS_AT_ONCE;
    uint4 x[X_VECTORS];
    const auto fetch = [&](int step) {
#pragma unroll
      for (int i = 0; LOADS_AHEAD && i < OWN_ROWS; ++i) fetch_weights(i, step);
      const int column = step * GEMM_DEPTH + own_vector * VECTOR - input.first_input;
      const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
#pragma unroll
      for (int i = 0; i < X_VECTORS; ++i) {
        const int token = own_token + i * TOKENS_AT_ONCE;
        x[i] = present ? load_vector(input.x + (shared.x_starts[token] + column)) : zero_vector();
      }
    };
    fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < X_VECTORS; ++i) {
        store_vector(shared.operands.x + (own_token + i * TOKENS_AT_ONCE) * T::STRIDE + own_vector * VECTOR, x[i]);
      }
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) {
        if (!LOADS_AHEAD) fetch_weights(i, step);
        store_halves<Format>(raw[i], step * STEP_GROUPS + own_group, weights.codebook,
                             shared.operands.weights + (own_row + i * ROWS_AT_ONCE) * T::STRIDE + own_group * GROUP);
      }
      fetch(step + 1);
      __syncthreads();
      multiply_step<T, FRAGMENTS>(shared.operands.x + first_token_of(0, token_warp) * T::STRIDE,
                                  shared.operands.weights + row_warp * T::WARP_ROWS * T::STRIDE, sums);
      __syncthreads();
    }
  });

  float* results = shared.results[warp_id()];
#pragma unroll
  for (int i = 0; i < T::TOKEN_FRAGMENTS; ++i) {
    const int first_token = first_token_of(i, token_warp);
    if (first_token >= tokens) break;
#pragma unroll
    for (int j = 0; j < T::ROW_FRAGMENTS; ++j) {
      wmma::store_matrix_sync(results + j * FRAGMENT, sums[i][j], T::RESULTS_STRIDE, wmma::mem_row_major);
    }
    __syncwarp();
    if (weights.up_offset) write_results<T, true>(results, first_token, tokens, row_warp, weights.rows, out);
    else write_results<T, false>(results, first_token, tokens, row_warp, weights.rows, out);
    __syncwarp();
  }
}
