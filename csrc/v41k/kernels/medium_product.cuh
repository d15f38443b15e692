// One tile of out = x · weightᵀ for up to 32 tokens. With so few, traffic through L1 and shared memory bounds it,
// and not the tensor cores. So tokens come in fragments of 8, and the warps share out the depth: an unpacked weight is
// written once and read once.
//
// A token's result depends neither on the other tokens nor on its place among them.
#pragma once

#include "tile_product.cuh"

constexpr int MEDIUM_TOKENS = 32;

// DEPTH is that of a step.
template <int THREADS, int ROWS, int DEPTH, int WARP_ROWS>
union MediumTile {
  static constexpr int FRAGMENT_TOKENS = 8, FRAGMENT_ROWS = 32, ROW_FRAGMENTS = WARP_ROWS / FRAGMENT_ROWS;
  static constexpr int ROW_WARPS = ROWS / WARP_ROWS, DEPTH_WARPS = THREADS / WARP / ROW_WARPS;
  static constexpr int WARP_DEPTH = DEPTH / DEPTH_WARPS;
  // The padding puts neighbouring rows in different banks.
  static constexpr int STRIDE = DEPTH + VECTOR, SUMS_STRIDE = ROWS + 4;
  static_assert(WARP_DEPTH % FRAGMENT == 0);

  template <class Use, class T, class Layout = void>
  using Fragment = wmma::fragment<Use, FRAGMENT_TOKENS, FRAGMENT_ROWS, FRAGMENT, T, Layout>;
  using RowSums = Fragment<wmma::accumulator, float>[ROW_FRAGMENTS];

  struct {
    alignas(32) half x[MEDIUM_TOKENS * STRIDE];
    alignas(32) half weights[ROWS * STRIDE];
  } operands;
  alignas(32) float sums[DEPTH_WARPS][FRAGMENT_TOKENS * SUMS_STRIDE];

  // Token t's row of x starts at `x_start(t)`. The codebook needs no barrier before the call. Without LOADS_AHEAD, for
  // groups that are too wide for the registers, a step loads its own weights.
  template <class Format, bool LOADS_AHEAD, class XStart>
  DEVICE void multiply(const TileInput& input, int tokens, XStart x_start, const TileWeights& weights,
                       const TileOutput& out) {
    constexpr int STEP_GROUPS = DEPTH / GROUP, STEP_VECTORS = DEPTH / VECTOR;
    constexpr int ROWS_AT_ONCE = THREADS / STEP_GROUPS, TOKENS_AT_ONCE = THREADS / STEP_VECTORS;
    constexpr int OWN_ROWS = ROWS / ROWS_AT_ONCE;

    // Eight neighbouring threads take 4 rows x 2 groups, so that their 16-byte stores fall in different banks.
    const int own_row = threadIdx.x / (4 * STEP_GROUPS) * 4 + threadIdx.x / 2 % 4;
    const int own_group = threadIdx.x / 8 % (STEP_GROUPS / 2) * 2 + threadIdx.x % 2;
    const int own_token = threadIdx.x / STEP_VECTORS, own_column = threadIdx.x % STEP_VECTORS * VECTOR;
    int row_starts[OWN_ROWS];
    typename Format::Raw raw[OWN_ROWS];
    // Past the end of a row a thread decodes its last group again, which meets zeros.
    const auto fetch_weights = [&](int i, int group) {
      raw[i] = Format::load(weights.planes, row_starts[i] + min(group, weights.groups_per_row - 1));
    };
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      row_starts[i] = held(matrix_row(weights, own_row + i * ROWS_AT_ONCE) * weights.groups_per_row);
      if (LOADS_AHEAD) fetch_weights(i, own_group);
    }
    const int first_row = warp_id() % ROW_WARPS * WARP_ROWS, depth_warp = warp_id() / ROW_WARPS;
    const half* warp_x = operands.x + uniform(depth_warp * WARP_DEPTH);
    const half* warp_weights = operands.weights + uniform(first_row * STRIDE + depth_warp * WARP_DEPTH);
    half* own_x = operands.x + held(own_token * STRIDE + own_column);
    half* own_weights = operands.weights + held(own_row * STRIDE + own_group * GROUP);

    with_count<MEDIUM_TOKENS / FRAGMENT_TOKENS>(ceil_div(tokens, FRAGMENT_TOKENS), [&](auto fragments) {
      constexpr int FRAGMENTS = decltype(fragments)::value;
      constexpr int X_VECTORS = (FRAGMENTS * FRAGMENT_TOKENS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;
      const auto has_token = [&](int i) { return i < X_VECTORS - 1 || own_token + i * TOKENS_AT_ONCE < tokens; };
      int x_starts[X_VECTORS];
#pragma unroll
      for (int i = 0; i < X_VECTORS; ++i) x_starts[i] = held(x_start(min(own_token + i * TOKENS_AT_ONCE, tokens - 1)));
      uint4 x[X_VECTORS];
      const auto fetch_x = [&](int step) {
        const int column = step * DEPTH + own_column - input.first_input;
        const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
#pragma unroll
        for (int i = 0; i < X_VECTORS; ++i) {
          x[i] = present && has_token(i) ? load_vector(input.x + (x_starts[i] + column)) : zero_vector();
        }
      };
      fetch_x(0);
      RowSums totals[FRAGMENTS];
#pragma unroll
      for (int i = 0; i < FRAGMENTS * ROW_FRAGMENTS; ++i) {
        wmma::fill_fragment(totals[i / ROW_FRAGMENTS][i % ROW_FRAGMENTS], 0.0f);
      }

      __syncthreads();
#pragma unroll 1
      for (int step = 0; step < ceil_div(weights.groups_per_row, STEP_GROUPS); ++step) {
        // The weights go to registers first, so that unpacking can start while other warps still multiply.
        const int group = step * STEP_GROUPS + own_group;
        uint4 halves[OWN_ROWS][GROUP / VECTOR];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
          if (!LOADS_AHEAD) fetch_weights(i, group);
          store_halves<Format>(raw[i], group, weights.codebook, reinterpret_cast<half*>(halves[i]));
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < X_VECTORS; ++i) {
          if (has_token(i)) store_vector(own_x + i * TOKENS_AT_ONCE * STRIDE, x[i]);
        }
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
          for (int j = 0; j < GROUP / VECTOR; ++j) {
            store_vector(own_weights + i * ROWS_AT_ONCE * STRIDE + j * VECTOR, halves[i][j]);
          }
          if (LOADS_AHEAD) fetch_weights(i, group + STEP_GROUPS);
        }
        fetch_x(step + 1);
        __syncthreads();
        multiply_step(warp_x, warp_weights, totals);
      }

#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) {
        __syncthreads();
#pragma unroll
        for (int j = 0; j < ROW_FRAGMENTS; ++j) {
          float* own_sums = sums[depth_warp] + first_row + j * FRAGMENT_ROWS;
          wmma::store_matrix_sync(own_sums, totals[i][j], SUMS_STRIDE, wmma::mem_row_major);
        }
        __syncthreads();
        write_results(i * FRAGMENT_TOKENS, tokens, weights, out);
      }
    });
  }

  // The row of the matrix that is row `row` of the tile: those of `gate` come first, and then the same ones of `up`.
  // Past the matrix's edge it is the last one again, whose products are dropped.
  static DEVICE int matrix_row(const TileWeights& weights, int row) {
    constexpr int HALF = ROWS / 2;
    const int own = weights.up_offset ? row % HALF : row;
    return weights.first_row + min(own, weights.rows - 1) + row / HALF * weights.up_offset;
  }

  // The rows of absent tokens hold anything, and their results are dropped.
  template <int FRAGMENTS>
  static DEVICE void multiply_step(const half* x, const half* weights, RowSums (&totals)[FRAGMENTS]) {
#pragma unroll
    for (int depth = 0; depth < WARP_DEPTH; depth += FRAGMENT) {
      Fragment<wmma::matrix_b, half, wmma::col_major> right[ROW_FRAGMENTS];
#pragma unroll
      for (int j = 0; j < ROW_FRAGMENTS; ++j) {
        wmma::load_matrix_sync(right[j], weights + j * FRAGMENT_ROWS * STRIDE + depth, STRIDE);
      }
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) {
        Fragment<wmma::matrix_a, half, wmma::row_major> left;
        wmma::load_matrix_sync(left, x + i * FRAGMENT_TOKENS * STRIDE + depth, STRIDE);
#pragma unroll
        for (int j = 0; j < ROW_FRAGMENTS; ++j) wmma::mma_sync(totals[i][j], left, right[j], totals[i][j]);
      }
    }
  }

  DEVICE float sum(int token, int row) const {
    float total = sums[0][token * SUMS_STRIDE + row];
#pragma unroll
    for (int warp = 1; warp < DEPTH_WARPS; ++warp) total += sums[warp][token * SUMS_STRIDE + row];
    return total;
  }

  // Writes the results of the fragment of tokens that lies in `sums`. A thread has two rows, half a tile apart.
  DEVICE void write_results(int first_token, int tokens, const TileWeights& weights, const TileOutput& out) const {
    constexpr int HALF = ROWS / 2;
    const int row = threadIdx.x % HALF, count = min(tokens - first_token, FRAGMENT_TOKENS);
#pragma unroll 1
    for (int token = threadIdx.x / HALF; token < count && row < weights.rows; token += THREADS / HALF) {
      const int64_t place = out.start + ((first_token + token) * out.stride + row);
      if (weights.up_offset) {
        out.halves[place] = swiglu(sum(token, row), sum(token, HALF + row), out.limit);
      } else {
        out.floats[place] = sum(token, row);
        if (HALF + row < weights.rows) out.floats[place + HALF] = sum(token, HALF + row);
      }
    }
  }
};
