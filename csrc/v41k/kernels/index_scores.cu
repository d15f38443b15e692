// score_j = Σ_h ω_h max(ι_h · κ_j, 0), on the tensor cores. The sums are FP32, as real scores pass FP16's range.
//
// The grid is (blocks that share the tiles of columns, tiles of tokens). A warp holds 32 keys as fragments, and reuses
// them for the tokens of its tile. Only live columns cost anything, so one graph serves every depth.
#include "columns.cuh"
#include "packing.cuh"

constexpr int THREADS = 128;
constexpr int KEY_WIDTH = 128;
constexpr int MAX_HEADS = 64;
constexpr int TILE_COLUMNS = 128;
constexpr int PACKED_BYTES = KEY_WIDTH / 2 + KEY_WIDTH / KEY_BLOCK;
constexpr int STRIDE = KEY_WIDTH + VECTOR;
constexpr int KEY_VECTORS = KEY_WIDTH / VECTOR;
constexpr int KEY_FRAGMENTS = KEY_WIDTH / FRAGMENT;
constexpr int WARP_PARTS = WARP / FRAGMENT;  // of a warp's keys, each as wide as a fragment
constexpr int SUM_STRIDE = WARP + 4;
static_assert(TILE_COLUMNS == THREADS);

struct TokenOperands {
  alignas(32) half queries[MAX_HEADS * STRIDE];
  alignas(32) float weights[MAX_HEADS * FRAGMENT];  // ω_h along the whole of row h, to be loaded as a fragment
  alignas(32) float head_sums[THREADS / WARP][FRAGMENT * SUM_STRIDE];
};

union ScorerShared {
  alignas(32) half keys[TILE_COLUMNS * STRIDE];
  TokenOperands token;
};

// Copies a warp's keys, of which lane i has the i-th's `row`, or -1 for none. `load(row, entry)` starts to read eight
// entries, and all are loaded before any is unpacked.
template <class Load, class Unpack>
DEVICE void stage_keys(half* staged, int row, Load load, Unpack unpack) {
  constexpr int AT_ONCE = WARP / KEY_VECTORS;
  const int entry = lane_id() % KEY_VECTORS * VECTOR, first = lane_id() / KEY_VECTORS;
  decltype(load(0, 0)) loaded[WARP / AT_ONCE];
#pragma unroll
  for (int i = 0; i < WARP / AT_ONCE; ++i) {
    loaded[i] = load(__shfl_sync(ALL_LANES, max(row, 0), first + i * AT_ONCE), entry);  // no score reads an absent key
  }
#pragma unroll
  for (int i = 0; i < WARP / AT_ONCE; ++i) {
    store_vector(staged + (first + i * AT_ONCE) * STRIDE + entry, unpack(loaded[i]));
  }
  __syncwarp();
}

// A thread's part of one token's queries and weights, on its way to shared memory.
struct Fetched {
  static constexpr int AT_ONCE = THREADS / KEY_VECTORS;
  static_assert(KEY_VECTORS == FRAGMENT);  // so a thread has an entry of the weights for each vector of the queries
  uint4 vectors[MAX_HEADS / AT_ONCE];
  float weights[MAX_HEADS / AT_ONCE];

  DEVICE void load(const half* token_queries, const float* token_weights, int heads) {
#pragma unroll
    for (int i = 0; i < MAX_HEADS / AT_ONCE; ++i) {
      const int head = threadIdx.x / KEY_VECTORS + i * AT_ONCE;
      vectors[i] = head < heads ? load_vector(token_queries + (threadIdx.x + i * THREADS) * VECTOR) : zero_vector();
      weights[i] = head < heads ? token_weights[head] : 0.0f;
    }
  }

  DEVICE void stage(TokenOperands& to, int padded_heads, float weight_scale) const {
#pragma unroll
    for (int i = 0; i < MAX_HEADS / AT_ONCE; ++i) {
      if (i * AT_ONCE >= padded_heads) break;
      const int head = threadIdx.x / KEY_VECTORS + i * AT_ONCE;
      store_vector(to.queries + head * STRIDE + threadIdx.x % KEY_VECTORS * VECTOR, vectors[i]);
      to.weights[threadIdx.x + i * THREADS] = weights[i] * weight_scale;
    }
  }
};

KERNEL(index_scores, THREADS, 2)(const half* __restrict__ queries, const float* __restrict__ weights, int heads,
                                 float weight_scale, const void* __restrict__ keys, bool packed, int64_t slot_bytes,
                                 int capacity, const int* __restrict__ positions, const int* __restrict__ slots,
                                 int tokens, int tile_tokens, int ratio, const int* __restrict__ candidates,
                                 int block_count, int block_size, float* out, int64_t out_stride) {
  __shared__ ScorerShared shared;
  const int first_token = blockIdx.y * tile_tokens, stop_token = min(first_token + tile_tokens, tokens);
  const int padded_heads = ceil_div(heads, FRAGMENT) * FRAGMENT;

  for (int first_column = blockIdx.x * TILE_COLUMNS;; first_column += gridDim.x * TILE_COLUMNS) {
    TransposedFragment held[WARP_PARTS][KEY_FRAGMENTS];
    Fetched fetched;
    int held_slot = -1, fetched_token = -1;
    const auto fetch = [&](int64_t token) {
      fetched.load(queries + token * heads * KEY_WIDTH, weights + token * heads, heads);
      fetched_token = token;
    };
    for (int token = first_token; token < stop_token; ++token) {
      const Columns columns(positions[token], ratio, candidates, token, block_count, block_size);
      if (first_column >= columns.bound()) continue;
      const int column = first_column + threadIdx.x, own_row = columns.row(column);
      if (fetched_token != token) fetch(token);

      if (candidates || slots[token] != held_slot) {
        held_slot = slots[token];
        __syncthreads();
        // Later tokens of the tile see more rows than this one. A row not yet written spoils only its own column.
        const int row = candidates ? own_row : column, held_row = row < capacity ? row : -1;
        half* staged = shared.keys + warp_id() * WARP * STRIDE;
        const uint8_t* own_keys = static_cast<const uint8_t*>(keys) + held_slot * slot_bytes;
        if (packed) {
          const auto load = [&](int64_t row, int entry) {
            return load_packed<KEY_WIDTH, KEY_BLOCK>(own_keys + row * PACKED_BYTES, entry);
          };
          stage_keys(staged, held_row, load, [](PackedVector vector) { return unpack_key(vector); });
        } else {
          const auto load = [&](int64_t row, int entry) {
            return load_vector(reinterpret_cast<const half*>(own_keys) + row * KEY_WIDTH + entry);
          };
          stage_keys(staged, held_row, load, [](uint4 halves) { return halves; });
        }
#pragma unroll
        for (int i = 0; i < WARP_PARTS * KEY_FRAGMENTS; ++i) {
          const half* part = staged + i / KEY_FRAGMENTS * FRAGMENT * STRIDE;
          const int depth = i % KEY_FRAGMENTS;
          wmma::load_matrix_sync(held[i / KEY_FRAGMENTS][depth], part + depth * FRAGMENT, STRIDE);
        }
      }

      __syncthreads();
      fetched.stage(shared.token, padded_heads, weight_scale);
      __syncthreads();
      if (token + 1 < stop_token) fetch(token + 1);

      SumFragment totals[WARP_PARTS];
#pragma unroll
      for (int part = 0; part < WARP_PARTS; ++part) wmma::fill_fragment(totals[part], 0.0f);
#pragma unroll 1
      for (int head = 0; head < padded_heads; head += FRAGMENT) {
        SumFragment matches[WARP_PARTS], omega;
#pragma unroll
        for (int part = 0; part < WARP_PARTS; ++part) wmma::fill_fragment(matches[part], 0.0f);
#pragma unroll
        for (int i = 0; i < KEY_FRAGMENTS; ++i) {
          LeftFragment query;
          wmma::load_matrix_sync(query, shared.token.queries + head * STRIDE + i * FRAGMENT, STRIDE);
#pragma unroll
          for (int part = 0; part < WARP_PARTS; ++part)
            wmma::mma_sync(matches[part], query, held[part][i], matches[part]);
        }
        wmma::load_matrix_sync(omega, shared.token.weights + head * FRAGMENT, FRAGMENT, wmma::mem_row_major);
#pragma unroll
        for (int part = 0; part < WARP_PARTS; ++part) {
#pragma unroll
          for (int i = 0; i < omega.num_elements; ++i)
            totals[part].x[i] = fmaf(omega.x[i], fmaxf(matches[part].x[i], 0.0f), totals[part].x[i]);
        }
      }
      float* head_sums = shared.token.head_sums[warp_id()];
#pragma unroll
      for (int part = 0; part < WARP_PARTS; ++part) {
        wmma::store_matrix_sync(head_sums + part * FRAGMENT, totals[part], SUM_STRIDE, wmma::mem_row_major);
      }
      __syncwarp();
      if (own_row >= 0) {
        float score = 0.0f;
#pragma unroll
        for (int head = 0; head < FRAGMENT; ++head) score += head_sums[head * SUM_STRIDE + lane_id()];
        out[token * out_stride + column] = score;
      }
    }
    if (held_slot < 0) return;  // no token reaches this far
  }
}
