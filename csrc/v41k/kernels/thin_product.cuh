// One tile of out = x · weightᵀ for a few tokens. What bounds it is the traffic through L1 and shared memory, so:
// neighbouring threads fetch neighbouring groups of a row; a fragment has 8 tokens and 32 weight rows, so that little
// of x is read for each weight; and the warps share out the depth, so that each weight is read once.
//
// A token's result depends neither on the other tokens, nor on TOKENS, FRAGMENTS or AHEAD.
#pragma once

#include "counted.cuh"
#include "formats.cuh"

constexpr int THIN_THREADS = 256;
constexpr int THIN_ROWS = 32;
constexpr int THIN_DEPTH = 256;  // of a step, in which each thread decodes one group
constexpr int FRAGMENT_TOKENS = 8;

constexpr int THIN_WARPS = THIN_THREADS / WARP, THIN_GROUPS = THIN_DEPTH / GROUP;
static_assert(THIN_ROWS * THIN_GROUPS == THIN_THREADS && THIN_DEPTH == WARP * VECTOR);

// The weights of the calling thread, which are row `thin_row()` of the tile.
struct WeightRow {
  Planes planes;
  int row, groups;
};

DEVICE int thin_row() { return threadIdx.x / THIN_GROUPS; }

DEVICE WeightRow weight_row(const uint8_t* matrix, int rows, int columns, int row) {
  return {{matrix, rows * (columns / GROUP)}, row, columns / GROUP};
}

// Section j of a row has vector j of each of the step's groups. With the padding, no access meets a bank twice.
template <int TOKENS>
union ThinTile {
  static constexpr int SECTION = THIN_GROUPS * VECTOR, X_SECTION = SECTION + FRAGMENT;
  static constexpr int STRIDE = THIN_DEPTH + VECTOR, X_STRIDE = GROUP / VECTOR * X_SECTION + VECTOR;
  static constexpr int SUMS_STRIDE = THIN_ROWS + 4;

  struct {
    alignas(32) half x[TOKENS * X_STRIDE];
    alignas(32) half weights[THIN_ROWS * STRIDE];
  } operands;
  alignas(32) float sums[THIN_WARPS][TOKENS * SUMS_STRIDE];

  DEVICE float sum(int token, int row) const {
    float total = sums[0][token * SUMS_STRIDE + row];
#pragma unroll
    for (int warp = 1; warp < THIN_WARPS; ++warp) total += sums[warp][token * SUMS_STRIDE + row];
    return total;
  }

  // Multiplies the steps from `first` to `stop`, with AHEAD of them being loaded at any time. Token t's row of x starts
  // at `x_start(t)`. `codebook` needs no barrier before the call, and `sum` needs none after it. `tokens` must reach
  // into the last of the FRAGMENTS.
  template <class Format, int AHEAD, int FRAGMENTS = TOKENS / FRAGMENT_TOKENS, class XStart>
  DEVICE void multiply(const TileInput& input, int tokens, XStart x_start, const WeightRow& own, int first, int stop,
                       const uint32_t* codebook) {
    static_assert(FRAGMENT_TOKENS == THIN_WARPS);  // a warp fetches one token of each fragment
    const int own_group = threadIdx.x % THIN_GROUPS, warp = uniform(warp_id());
    const int row_start = held(own.row * own.groups), own_column = held(lane_id() * VECTOR - input.first_input);
    const auto own_token = [&](int i) { return i * FRAGMENT_TOKENS + warp; };
    const auto has_token = [&](int i) { return i < FRAGMENTS - 1 || own_token(i) < tokens; };

    typename Format::Raw raw[AHEAD];
    uint4 x[AHEAD][FRAGMENTS];
    const auto fetch_weights = [&](int slot, int step) {
      // Past the end of a row a thread decodes its last group again, which meets zeros.
      raw[slot] = Format::load(own.planes, row_start + min(step * THIN_GROUPS + own_group, own.groups - 1));
    };
    int x_starts[FRAGMENTS];
    const auto fetch_x = [&](int slot, int step) {
      const int column = step * THIN_DEPTH + own_column;
      const bool present = static_cast<uint32_t>(column) < static_cast<uint32_t>(input.inputs);
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) {
        if (has_token(i)) x[slot][i] = present ? load_vector(input.x + (x_starts[i] + column)) : zero_vector();
      }
    };
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) x_starts[i] = uniform(x_start(min(own_token(i), tokens - 1)));
#pragma unroll
    for (int slot = 0; slot < AHEAD; ++slot) {
      if (slot == 0 || first + slot < stop) fetch_weights(slot, first + slot), fetch_x(slot, first + slot);
    }

    wmma::fragment<wmma::accumulator, FRAGMENT_TOKENS, THIN_ROWS, FRAGMENT, float> totals[FRAGMENTS];
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) wmma::fill_fragment(totals[i], 0.0f);
    constexpr int SECTIONS = GROUP / VECTOR;
    half* own_x = operands.x + held(warp * X_STRIDE + lane_id() % SECTIONS * X_SECTION + lane_id() / SECTIONS * VECTOR);
    half* own_weights = operands.weights + held(thin_row() * STRIDE + own_group * VECTOR);
    const int depth = warp * (THIN_DEPTH / THIN_WARPS), x_depth = depth + depth / SECTION * FRAGMENT;
    __syncthreads();
    for (int base = first; base < stop; base += AHEAD) {
#pragma unroll
      for (int slot = 0; slot < AHEAD; ++slot) {
        const int step = base + slot;
        if (step >= stop) break;
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) {
          if (has_token(i)) store_vector(own_x + i * FRAGMENT_TOKENS * X_STRIDE, x[slot][i]);
        }
        store_halves<Format>(raw[slot], own_group, codebook, own_weights, SECTION);
        if (step + AHEAD < stop) fetch_weights(slot, step + AHEAD), fetch_x(slot, step + AHEAD);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < THIN_DEPTH / THIN_WARPS; k += FRAGMENT) {
          wmma::fragment<wmma::matrix_b, FRAGMENT_TOKENS, THIN_ROWS, FRAGMENT, half, wmma::col_major> right;
          wmma::load_matrix_sync(right, operands.weights + depth + k, STRIDE);
#pragma unroll
          for (int i = 0; i < FRAGMENTS; ++i) {
            // The rows of absent tokens hold anything, and their results are dropped.
            wmma::fragment<wmma::matrix_a, FRAGMENT_TOKENS, THIN_ROWS, FRAGMENT, half, wmma::row_major> left;
            wmma::load_matrix_sync(left, operands.x + i * FRAGMENT_TOKENS * X_STRIDE + x_depth + k, X_STRIDE);
            wmma::mma_sync(totals[i], left, right, totals[i]);
          }
        }
        __syncthreads();
      }
    }
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      float* own_sums = sums[warp] + i * FRAGMENT_TOKENS * SUMS_STRIDE;
      wmma::store_matrix_sync(own_sums, totals[i], SUMS_STRIDE, wmma::mem_row_major);
    }
    __syncthreads();
  }
};
